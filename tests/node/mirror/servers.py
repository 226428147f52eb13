"""Servers on loopback: SeaweedFS, a proxy that does harm to chosen requests, and a web server."""

import http.client
import json
import shutil
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.processes import eventually, free_port

KEY = "dummy"
SECRET = "dummy-secret"


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def web_server(folder, paths):
    """It knows no ranges and lists nothing. Like a careless cache, it answers a URL for ever as it first did."""
    answers = {}

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            file = folder / self.path.partition("?")[0].lstrip("/")
            if self.path not in answers and file.is_file():
                answers[self.path] = file.read_bytes()
            if self.path not in answers:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(answers[self.path])

        def log_message(self, *_):
            pass

    return serving(Handler)


@contextmanager
def proxy_to(port):
    """`harm(method, path)` runs before each request, and may block. It can return "refuse" or "cut"."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            harm = server.harm(self.command, self.path)
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                if harm != "refuse":
                    sent = body[: len(body) // 2] if harm == "cut" else body
                    upstream.request(self.command, self.path, sent, dict(self.headers))
                if harm:
                    self.close_connection = True
                    return
                answer = upstream.getresponse()
                data = answer.read()
            server.served.append((self.command, self.path, answer.status))
            self.send_response_only(answer.status)
            headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
            for name, value in ({"Content-Length": len(data)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = forward
        do_PUT = forward
        do_POST = forward
        do_HEAD = forward
        do_DELETE = forward

    with serving(Handler) as server:
        server.harm = lambda method, path: None
        server.served = []
        yield server


@contextmanager
def seaweedfs(folder):
    """Gives the port of its S3 gateway, once that listens."""
    weed = shutil.which("weed", path=Path(__file__).parents[3] / "build/seaweedfs/bin") or shutil.which("weed")
    if weed is None:
        pytest.skip("SeaweedFS is not installed: run make test-mirror")
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    flags = dict(zip(names, ports, strict=True)) | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.volumeSizeLimitMB": 256,
        "volume.max": 16,
        "volume.minFreeSpace": "100MiB",
        "master.raftHashicorp": "true",  # it elects itself sooner
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:

        def listens():
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", flags["s3.port"])):
                return True

        try:
            eventually(listens)
            yield flags["s3.port"]
        finally:
            server.kill()
            for port in ports:
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
