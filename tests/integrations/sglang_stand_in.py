"""A server with SGLang's routes, which calls the real loader. It shows what `serve` does, and nothing about SGLang.

It writes each path to the file `calls`, and fails as many loads as the file `failures` says.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from pkgutil import resolve_name

import torch


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.lm_head = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50, bias=False)
        self.up_proj, self.norm = torch.nn.Linear(32, 32), torch.nn.RMSNorm(32)
        self.lm_head.weight = self.embed_tokens.weight
        self.bfloat16()

    def load_weights(self, pairs):
        """Skips the names that it does not know, as SGLang's models do."""
        self.load_state_dict(dict(pairs), strict=False)


class FailingModel(TinyModel):
    def load_weights(self, pairs):
        raise MemoryError("no room")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"version": "0.5.23", "model_path": self.server.given.model_path, "tp_size": 1})

    def do_POST(self):
        body, server, reply = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server, {}
        with open("calls", "a") as calls:
            print(self.path, file=calls)
        if self.path == "/update_weights_from_tensor":
            failures = int(Path("failures").read_text())
            Path("failures").write_text(str(max(failures - 1, 0)))
            server.model, server.label = FailingModel() if failures else TinyModel(), body["weight_version"]
            resolve_name(body["load_format"])(server.model, [])
        elif self.path == "/tokenize":
            reply = {"tokens": [len(body["prompt"])]}
        elif self.path == "/generate":
            reply = [self.completion(each["sampling_seed"]) for each in body["sampling_params"]]
        self.reply(reply)

    def completion(self, seed):
        """The token is the seed, and its logprob comes from one of the weights."""
        drawn = [[-abs(self.server.model.up_proj.bias[0].item()), seed, None]]
        spans = [{"version": self.server.label, "start": 0, "end": 1}]
        meta = {"finish_reason": {"type": "length"}, "output_token_logprobs": drawn, "weight_versions": spans}
        return {"text": "", "meta_info": meta}

    def reply(self, content):
        is_open = self.command == "GET" or self.path in ("/generate", "/tokenize")
        key = self.server.given.api_key if is_open else self.server.given.admin_api_key
        self.send_response_only(200 if self.headers["Authorization"] == f"Bearer {key}" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--model-path", "--port", "--api-key", "--admin-api-key"):
        parser.add_argument(flag)
    given = parser.parse_known_args()[0]
    with ThreadingHTTPServer(("127.0.0.1", int(given.port)), Handler) as server:
        server.given = given
        server.serve_forever()
