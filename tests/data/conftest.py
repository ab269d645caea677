import socket
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXDIGITS_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Block DNS lookups of other hosts, and fail the test even if the code under test suppresses the error."""
    resolve, blocked_hosts = socket.getaddrinfo, []

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            blocked_hosts.append(host)
            raise OSError(f"a test looked up {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    assert not blocked_hosts


@pytest.fixture(scope="session")
def public_data():
    directory = Path(__file__).parents[3] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return directory
