"""Runs the gate with those of SGLang's real modules that need no CUDA. The arguments are its folder and its flags."""

import argparse
import importlib.util
import sys
import types
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient


def main(source, flags):
    for name in ("sglang", "sglang.srt", "sglang.srt.utils"):  # without their __init__.py, which imports all else
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(source, *name.split(".")[1:]))]
    if importlib.util.find_spec("fastapi") is None:
        sys.modules["fastapi.responses"] = types.SimpleNamespace(ORJSONResponse=JSONResponse)
    sys.modules["sglang.srt.utils.json_response"] = types.SimpleNamespace(ORJSONResponse=JSONResponse)
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    load_plugins()
    from sglang.srt.utils import auth

    parser = argparse.ArgumentParser()
    parser.add_argument("--api-key")
    parser.add_argument("--admin-api-key")
    secrets = vars(parser.parse_args(ConfigArgumentMerger(parser).merge_config_with_args(flags)))
    admin_route = Route("/flush_cache", lambda _: JSONResponse({}))
    app = Starlette(routes=[admin_route, Route("/{path}", lambda _: JSONResponse(secrets))])
    if hasattr(auth, "auth_level"):
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(admin_route.endpoint)
        auth.add_api_key_middleware(app, **secrets)
    else:  # from 1.0 on, a file gives each route's level, and the keys are known only later
        keys = []
        auth.add_api_key_middleware(app, get_keys=lambda: keys)
        keys += secrets["api_key"], secrets["admin_api_key"]

    def get(path, key=""):
        return TestClient(app).get(path, headers={"Authorization": f"Bearer {key}"})

    assert get("/generate", "user").status_code == 503
    assert get("/p2psync/gate/open", secrets["admin_api_key"]).status_code == 200
    expected = {
        "/health": [200, 200, 200],
        "/health_generate": [401, 200, 401],
        "/generate": [401, 200, 401],
        "/flush_cache": [401, 401, 200],
    }
    for path, statuses in expected.items():
        assert [get(path, key).status_code for key in ("", "user", "admin")] == statuses, path
    assert "p2psync" not in get("/server_info", "user").text


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
