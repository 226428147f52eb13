"""huggingface_hub's real classes, against a stand-in for the Hub and its storage on loopback."""

import json
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler

import fsspec
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from p2psync.node.mirror import buckets
from p2psync.options.mirror_location import Location
from tests.node.mirror.servers import serving

ABOUT = {"id": "me/runs", "private": True, "createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}


class Hub(BaseHTTPRequestHandler):
    """It refuses the requests whose path holds `server.refused`, and never answers those with `server.ignored`."""

    def answer(self):
        server = self.server
        server.requests.append((self.path, self.read_body()))
        if server.ignored in self.path:
            server.is_over.wait()
            return
        status, body = self.reply()
        self.send_response_only(403 if server.refused in self.path else status)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = answer
    do_POST = answer

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body

    def reply(self):
        replies = {
            "xet-write-token": {"casUrl": self.server.url, "accessToken": "dummy", "exp": int(time.time()) + 3600},
            "/xorbs/": {"was_inserted": True},
            "/v1/shards": {"result": 1},
            "/batch": {"failed": []},
            "/tree": [],
            "/resolve/": b"stored",
            "/api/buckets/me/runs": ABOUT,
        }
        return next(((200, body) for part, body in replies.items() if part in self.path), (404, {}))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    buckets._configure_hub_client.cache_clear()
    with serving(Hub) as server:
        server.requests = []
        server.refused = "nothing at all"
        server.ignored = "nothing at all"
        server.is_over = threading.Event()
        monkeypatch.setitem(fsspec.config.conf, "hf", {"token": False, "endpoint": server.url})
        server.bucket = buckets.bucket_at(Location.parse("hf://buckets/me/runs/seven"), "swarm")
        yield server
        server.is_over.set()
    buckets._configure_hub_client.cache_clear()
    huggingface_hub.set_client_factory(default_client_factory)


def test_an_object_is_uploaded_and_then_named(hub):
    hub.bucket.write("block", data := bytes(range(256)))
    assert any(data in body for path, body in hub.requests if "/xorbs/" in path)
    (named,) = [json.loads(body) for path, body in hub.requests if path.endswith("/batch")]
    assert (named["type"], named["path"]) == ("addFile", "seven/swarm/block")


@pytest.mark.parametrize("step", ["xet-write-token", "/xorbs/", "/batch"])
def test_a_refused_write_leaves_no_file(hub, tmp_path, step):
    hub.refused = step
    with pytest.raises(Exception, match="403"):
        hub.bucket.write("block", step.encode() * 1000)
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("step", "call"),
    [
        ("/api/buckets/me/runs", lambda bucket: bucket.read("head", 10)),
        ("/tree", lambda bucket: bucket.list_sizes()),
        ("/batch", lambda bucket: bucket.write("block", b"unanswered")),
        ("/batch", lambda bucket: bucket.remove("block")),
    ],
)
def test_a_call_that_is_never_answered_ends(hub, monkeypatch, step, call):
    monkeypatch.setattr(buckets, "_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the library's own tries
    hub.ignored = step
    with pytest.raises(Exception, match="timed out"):
        call(hub.bucket)


def test_a_read_does_not_list_the_folder(hub):
    """A snapshot has thousands of objects, and the Hub limits requests."""
    assert hub.bucket.read("block", 100) == b"stored"
    assert not [path for path, _ in hub.requests if "/tree" in path]
