"""A web server on loopback, for files and for the part of Hugging Face's API that downloads need."""

import hashlib
import json
import re
import socket
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from huggingface_hub import constants

COMMIT = "1" * 40


class Handler(SimpleHTTPRequestHandler):
    """Serves its folder, in which `OWNER/NAME/` is also a repository of the hub."""

    def do_GET(self):
        if match := re.match(r"/api/models/(\w+/\w+)/(revision|tree)/", self.path):
            self._describe(match[1], match[2])
        else:
            super().do_GET()

    def _describe(self, repository, part):
        folder = Path(self.directory, repository)
        if not folder.is_dir():
            return self.send_error(404)
        tree = [
            {
                "type": "file",
                "path": str(path.relative_to(folder)),
                "size": path.stat().st_size,
                "oid": _tag(path),
            }
            for path in folder.rglob("*")
            if path.is_file()
        ]
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(
            json.dumps(tree if part == "tree" else {"id": repository, "sha": COMMIT}).encode()
        )

    def translate_path(self, path):
        return super().translate_path(re.sub(r"/resolve/[^/]+", "", path))

    def end_headers(self):
        if (file := Path(self.translate_path(self.path))).is_file():
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", _tag(file))
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Yield the address of `folder`. Meanwhile it stands in for the hub, and no other host can be reached."""
    folder.mkdir(parents=True, exist_ok=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    url = f"http://127.0.0.1:{server.server_port}"
    look_up = socket.getaddrinfo

    def only_the_server(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"tried to reach {host}:{port}")
        return look_up(host, port, *args, **kwargs)

    with server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_the_server)
        patch.setenv("no_proxy", "*")
        # The hub's client has read HF_ENDPOINT and its kin on import.
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(folder.with_name("hub-cache")))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        for switch in ("TELEMETRY", "IMPLICIT_TOKEN", "XET"):
            patch.setattr(constants, f"HF_HUB_DISABLE_{switch}", True)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield url
        finally:
            server.shutdown()


def _tag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()
