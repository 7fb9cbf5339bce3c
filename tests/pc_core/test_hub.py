"""Loading by a hub id, from a hub of our own on 127.0.0.1."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import pc_core
from tests.pc_core.test_folders import KEPT, refusal

NAME = "someone/dense-hmm"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, *_, name = self.path.split("/")
        if self.server.state == "down":
            return b""
        path = KEPT / model / name
        content = path.read_bytes() if path.exists() else b""
        self.send_response(200 if content else 404)
        self.send_header(
            "X-Error-Code", "EntryNotFound" if path.parent.exists() else "RepoNotFound"
        )
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.wfile.write(b"" if self.server.state == "breaking" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state, endpoint = "up", f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_and_then_needs_no_network(hub):
    assert pc_core.load(NAME).states == 3
    hub.state = "down"
    assert pc_core.load(NAME).states == 3


def test_each_failure_is_told_apart(hub, monkeypatch):
    assert "nor a hub model open to you" in refusal("someone/absent")
    hub.state = "down"
    assert "the hub cannot be reached" in refusal(NAME)
    hub.state = "breaking"
    assert "cannot download config.json" in refusal(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "the hub cannot be reached" in refusal("someone/circuit")
