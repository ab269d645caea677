"""Downloading pretrained weights, from a mock hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.models.resnet import Backbone
from jaxdigits.models.timm_weights import load_backbone_variables, pretrained
from tests.support.synthetic_resnets import make_resnet_tensors

constants = pytest.importorskip("huggingface_hub.constants")
save = pytest.importorskip("safetensors.numpy").save

MAIN_COMMIT = "a" * 40


@pytest.fixture(scope="module")
def tensors():
    return make_resnet_tensors()


@pytest.fixture
def hub(monkeypatch, tmp_path, tensors):
    """Serves `files` for any repository but `owner/absent`, and records each request's path."""
    files = {"config.json": b'{"architecture": "resnet18"}', "model.safetensors": save(tensors)}
    state, stopped = SimpleNamespace(files=files, requests=[], is_responsive=True), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if not state.is_responsive:
                stopped.wait()
                return
            *_, revision, filename = self.path.split("/")
            is_absent = self.path.startswith("/owner/absent/")
            content = b"" if is_absent else state.files.get(filename, b"")
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "RepoNotFound" if is_absent else "EntryNotFound")
            self.send_header("X-Repo-Commit", MAIN_COMMIT if revision == "main" else revision)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        stopped.set()
        server.shutdown()


@pytest.mark.parametrize("has_config", [True, False])
def test_pretrained_sends_no_request_when_cached(hub, tensors, has_config):
    if not has_config:
        del hub.files["config.json"]
    pretrained("owner/model")
    hub.requests.clear()
    _, variables = pretrained("owner/model")
    np.testing.assert_array_equal(variables["batch_stats"]["BatchNorm_0"]["var"], tensors["bn1.running_var"])
    assert hub.requests == []


def test_pretrained_requests_default_weights_by_commit(hub):
    pretrained()
    (revision,) = {path.split("/")[-2] for path in hub.requests}
    assert len(bytes.fromhex(revision)) == 20


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "vit_base_patch16_224"}, "holds a vit_base_patch16_224"),
        ({"model_type": "resnet"}, "holds a Transformers resnet"),
        ({"architecture": "resnet50"}, "Set backbone.architecture=resnet50"),
    ],
)
def test_backbone_rejects_config_before_downloading_weights(hub, config, message):
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(jd.UserError, match=message):
        load_backbone_variables(Backbone("owner/model"), 3)
    assert {path.split("/")[-1] for path in hub.requests} == {"config.json"}


def test_pretrained_times_out_on_unresponsive_hub(hub, monkeypatch):
    hub.is_responsive = False
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(jd.UserError, match="timed out"):
        pretrained("owner/model")
    assert len(hub.requests) <= 1


def test_pretrained_reports_missing_repository(hub):
    with pytest.raises(jd.UserError, match=r"owner/absent is not a local directory.*404"):
        pretrained("owner/absent")


def test_pretrained_reports_missing_weights(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(jd.UserError, match=r"has no model\.safetensors"):
        pretrained("owner/model")
