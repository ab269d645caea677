import gzip
import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdigits.data import load_data
from jaxdigits.data.readers import downloads
from jaxdigits.errors import UserError


@pytest.fixture(autouse=True)
def disable_retry_delay(monkeypatch):
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def mirror(monkeypatch):
    """A loopback HTTP server. `files` maps paths to content, and `truncated_bytes` shortens each response.

    The first `failure_count` requests get a 503, and `headers` are added to each response.
    """
    state = SimpleNamespace(files={}, requests=[], truncated_bytes=0, failure_count=0, headers={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = state.files.get(self.path, b"")
            self.send_response(503 if len(state.requests) <= state.failure_count else 200 if content else 404)
            for name, value in state.headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) - state.truncated_bytes])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("JAXDIGITS_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        yield state
        server.shutdown()


@pytest.fixture
def tiny_mirror(mirror, monkeypatch, tmp_path, write_idx, digits):
    """Serve a dataset `tiny`, with one checksum of a decompressed file and one of a compressed file."""
    images, labels = (write_idx(tmp_path / "file.gz", values).read_bytes() for values in digits)
    mirror.files = {"/tiny/images-ubyte.gz": images, "/tiny/labels-ubyte.gz": labels}
    content_by_name = {"images-ubyte": gzip.decompress(images), "labels-ubyte.gz": labels}
    sha256 = {name: hashlib.sha256(content).hexdigest() for name, content in content_by_name.items()}
    monkeypatch.setitem(downloads.DOWNLOADS, "tiny", downloads.Download("unused", sha256))
    return mirror


def test_download_is_cached(tiny_mirror, digits):
    for _ in range(2):
        np.testing.assert_array_equal(load_data("tiny").splits["all"].x[..., 0], digits[0])
    assert len(tiny_mirror.requests) == 2


def test_truncated_download_leaves_no_files_and_can_be_retried(tiny_mirror, cache_directory, digits):
    tiny_mirror.truncated_bytes = 100
    with pytest.raises(UserError, match=r"Cannot download .*images-ubyte.gz"):
        load_data("tiny")
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]
    tiny_mirror.truncated_bytes = 0
    np.testing.assert_array_equal(load_data("tiny").splits["all"].y, digits[1])


@pytest.mark.parametrize(
    ("content", "message"),
    [(gzip.compress(b"other"), "checksum"), (b"<html>", "gzip"), (b"", "404"), (bytes(200_000), "larger than")],
    ids=["altered", "login page", "missing", "oversized"],
)
def test_download_rejects_invalid_response(tiny_mirror, monkeypatch, content, message):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 50_000)
    tiny_mirror.files["/tiny/images-ubyte.gz"] = content
    with pytest.raises(UserError, match=message):
        load_data("tiny")


@pytest.mark.parametrize(("listening", "message"), [(False, "refused"), (True, "timed out")])
def test_download_failure_suggests_bundled_sample(monkeypatch, listening, message):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        if listening:
            unresponsive_socket.listen()
        monkeypatch.setenv("JAXDIGITS_MIRROR", f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}")
        with pytest.raises(UserError, match=f"{message}.*mnist-sample"):
            load_data("fashion-mnist")


def test_real_mnist_matches_checksums(mirror, public_data):
    mirror.files = {f"/mnist/{path.name}": path.read_bytes() for path in (public_data / "mnist").iterdir()}
    assert [len(split) for split in load_data("mnist").splits.values()] == [60_000, 10_000]


def test_download_retries_after_server_error(tiny_mirror, digits):
    tiny_mirror.failure_count = 2
    np.testing.assert_array_equal(load_data("tiny").splits["all"].y, digits[1])
    assert len(tiny_mirror.requests) == 4


@pytest.mark.parametrize("is_compressed_twice", [False, True])
def test_download_accepts_gzip_content_encoding(tiny_mirror, digits, is_compressed_twice):
    tiny_mirror.headers = {"Content-Encoding": "gzip"}
    if is_compressed_twice:
        tiny_mirror.files = {path: gzip.compress(content) for path, content in tiny_mirror.files.items()}
    split = load_data("tiny").splits["all"]
    np.testing.assert_array_equal(split.x[..., 0], digits[0])
    np.testing.assert_array_equal(split.y, digits[1])


def test_download_replaces_corrupt_cached_file(tiny_mirror, cache_directory, digits):
    load_data("tiny")
    path = cache_directory / "downloads" / "tiny" / "images-ubyte"
    path.write_bytes(path.read_bytes()[:16].ljust(path.stat().st_size, b"\0"))
    np.testing.assert_array_equal(load_data("tiny").splits["all"].x[..., 0], digits[0])


def test_download_accepts_cache_with_decompressed_copy(tiny_mirror, cache_directory, digits):
    directory = cache_directory / "downloads" / "tiny"
    directory.mkdir(parents=True)
    (directory / "labels-ubyte").write_bytes(gzip.decompress(tiny_mirror.files["/tiny/labels-ubyte.gz"]))
    np.testing.assert_array_equal(load_data("tiny").splits["all"].y, digits[1])
