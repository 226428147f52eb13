"""A server that behaves as SGLang's source says, around a tiny model. It runs the real loader and the real gate.

It shows what `serve` does, and nothing about SGLang. In its working folder, it writes each admin call to `calls`, and
each start to `starts`. Tests steer it with these files:

- `failures`: how many loads fail.
- `flaw`: a key of `MODELS`, or "no plugins".
- `compiling`: while it exists, a flush is refused. It goes once the server has run unpaused with `may_compile` there.
- `hold_probe`: while it exists, a probe waits.
"""

import argparse
import asyncio
import enum
import json
import sys
import types
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import torch
import uvicorn
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute

ADMIN_PATHS = {
    *("/pause_generation", "/continue_generation", "/flush_cache"),
    *("/begin_weight_update", "/update_weights_from_tensor", "/end_weight_update"),
}


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = torch.nn.Embedding(50, 32)
        self.lm_head = torch.nn.Linear(32, 50, bias=False)
        self.mlp = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(32, 32)})
        self.norm = torch.nn.RMSNorm(32)
        self.lm_head.weight = self.embed_tokens.weight
        self.bfloat16()

    def load_weights(self, pairs):
        """Skips the names that it does not know, as SGLang's models do."""
        self.load_state_dict(dict(pairs), strict=False)

    def after_first_load(self):
        pass

    def project(self, hidden):
        return self.mlp.up_proj(hidden)

    @torch.no_grad()
    def logprobs(self, tokens):
        """Of every next token, after each of `tokens`."""
        return self.lm_head(self.norm(self.project(self.embed_tokens(torch.tensor(tokens))))).float().log_softmax(-1)


class CopyingModel(TinyModel):
    """Computes with a private copy, so that a write is lost."""

    def after_first_load(self):
        self.copy = [each.clone() for each in self.mlp.parameters()]

    def project(self, hidden):
        return torch.nn.functional.linear(hidden, *self.copy)


class PackingModel(TinyModel):
    """Packs a matrix after its own load, and not after an update."""

    def after_first_load(self):
        self.mlp.up_proj.weight.data = self.mlp.up_proj.weight.data.T.contiguous()

    def project(self, hidden):
        return torch.nn.functional.linear(hidden, self.mlp.up_proj.weight.T.contiguous(), self.mlp.up_proj.bias)


class FailingModel(TinyModel):
    def load_weights(self, pairs):
        raise MemoryError("no room")


MODELS = {"copies": CopyingModel, "packs": PackingModel}


def read(name, default=""):
    return Path(name).read_text() if Path(name).exists() else default


def note(name, line):
    with open(name, "a") as file:
        print(line, file=file)


class Server:
    def __init__(self, given):
        self.given = given
        self.label = given.weight_version
        self.model = MODELS.get(read("flaw"), TinyModel)()
        self.model.load_weights(load_file(Path(given.model_path, "model.safetensors")).items())
        self.model.after_first_load()
        self.cache = {}
        self.is_update_open = False
        self.running = asyncio.Event()
        self.running.set()

    async def answer(self, request):
        path = request.url.path
        body = json.loads(await request.body() or "{}")
        if path in ADMIN_PATHS:
            note("calls", path)
            return JSONResponse({}, 200 if self.obey(path, body) else 400)
        if path == "/generate":
            while "logprob_start_len" in body and Path("hold_probe").exists():
                await asyncio.sleep(0.02)
            await self.running.wait()
            return JSONResponse(self.generate(body))
        if path == "/tokenize":
            return JSONResponse({"tokens": [len(body["prompt"])]})
        if path == "/server_info":
            return JSONResponse(vars(self.given) | {"version": "0.5.23", "tp_size": 1})
        return JSONResponse({}, 200 if path in ("/health", "/health_generate", "/ready", "/metrics") else 404)

    def obey(self, path, body):
        match path:
            case "/pause_generation":
                if self.running.is_set() and read("calls").count(path) > 1 and Path("may_compile").exists():
                    Path("compiling").unlink(missing_ok=True)
                self.running.clear()
            case "/continue_generation":
                self.running.set()
            case "/flush_cache":
                return self.flush()
            case "/begin_weight_update" | "/end_weight_update":
                was_open = self.is_update_open
                self.is_update_open = "begin" in path
                return was_open != self.is_update_open
            case "/update_weights_from_tensor":
                return self.is_update_open and self.load(body)
        return True

    def flush(self):
        if not Path("compiling").exists():
            self.cache.clear()
        return not Path("compiling").exists()

    def load(self, body):
        failures = int(read("failures", "0"))
        Path("failures").write_text(str(max(failures - 1, 0)))
        assert body["load_format"] in self.given.custom_weight_loader
        resolve_name(body["load_format"])(FailingModel() if failures else self.model, [])
        self.label = body["weight_version"]
        return not body["flush_cache"] or self.flush()

    def generate(self, body):
        tokens = body["input_ids"]
        if body.get("logprob_start_len") == 0:  # which reads nothing from the cache
            rows = self.model.logprobs(tokens)
            scored = [[rows[at, token].item(), token, None] for at, token in enumerate(tokens[1:])]
            return {"meta_info": {"input_token_logprobs": [[None, tokens[0], None], *scored]}}
        return list(map(self.completion, tokens, body["sampling_params"]))

    def completion(self, prompt, sampling):
        """The token is the seed."""
        token = sampling["sampling_seed"]
        logprobs = self.cache.setdefault(tuple(prompt), self.model.logprobs(prompt)[-1])
        drawn = [[logprobs[token].item(), token, None]]
        spans = [{"version": self.label, "start": 0, "end": 1}]
        meta = {"finish_reason": {"type": "length"}, "output_token_logprobs": drawn, "weight_versions": spans}
        return {"text": "", "meta_info": meta}


async def greet(socket):
    await socket.accept()
    await socket.close()


def make_auth_module():
    """It leaves open what SGLang's does: sockets, OPTIONS, and paths that begin like a probe's."""
    auth = types.ModuleType("sglang.srt.utils.auth")
    auth.AuthLevel = enum.Enum("AuthLevel", "NORMAL ADMIN_OPTIONAL")
    auth._get_auth_level_from_app_and_scope = lambda _, scope: auth.AuthLevel(1 + (scope["path"] in ADMIN_PATHS))

    def own_check(app, api_key, admin_api_key):
        async def check(scope, receive, send):
            is_open = scope["type"] != "http" or scope["method"] == "OPTIONS"
            is_open = is_open or scope["path"].startswith(("/health", "/ready", "/metrics"))
            key = admin_api_key if scope.get("path") in ADMIN_PATHS else api_key
            is_allowed = is_open or Headers(scope=scope).get("authorization") == f"Bearer {key}"
            await (app if is_allowed else JSONResponse({}, 401))(scope, receive, send)

        return check

    auth.add_api_key_middleware = lambda app, **keys: app.add_middleware(own_check, **keys)
    return auth


def read_command():
    parser = argparse.ArgumentParser(prog="sglang serve")
    parser.add_argument("--model-path", "--model")
    parser.add_argument("--custom-weight-loader", nargs="*")
    for flag in ("--port", "--api-key", "--admin-api-key", "--dtype", "--weight-version", "--config"):
        parser.add_argument(flag)
    words = sys.argv[sys.argv.index("serve") + 1 :]
    config = json.loads(Path(words[words.index("--config") + 1]).read_text())
    return parser.parse_args([*(word for key, value in config.items() for word in (f"--{key}", value)), *words])


def main():
    given = read_command()
    note("starts", json.dumps(sys.argv))
    utils = sys.modules["sglang.srt.utils"] = types.ModuleType("sglang.srt.utils")
    utils.auth = make_auth_module()
    if read("flaw") != "no plugins":
        for plugin in entry_points(group="sglang.srt.plugins"):
            plugin.load()()
    anything = Route("/{path:path}", Server(given).answer, methods=["GET", "POST", "OPTIONS"])
    app = Starlette(routes=[WebSocketRoute("/v1/realtime", greet), anything])
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"])
    utils.auth.add_api_key_middleware(app, api_key=given.api_key, admin_api_key=given.admin_api_key)
    uvicorn.run(app, host="127.0.0.1", port=int(given.port), log_level="error", timeout_graceful_shutdown=1)


if __name__ == "__main__":
    main()
