"""Fixtures for the tests of the server."""

import json

import pytest
from puppet import Puppet

pytest.register_assert_rewrite("wire")
from wire import APIS, Server  # noqa: E402


@pytest.fixture(params=APIS, ids=repr)
def api(request):
    return request.param


@pytest.fixture(scope="session")
def demo_path(repo):
    return repo / "models" / "demo.gguf"


@pytest.fixture(scope="session")
def cases(repo):
    return json.loads((repo / "tests" / "fixtures" / "demo" / "expected.json").read_text())


@pytest.fixture(scope="session")
def puppet(demo_path, tmp_path_factory):
    return Puppet(demo_path, tmp_path_factory.mktemp("puppet") / "puppet.gguf")


@pytest.fixture(scope="module")
def demo(sluice_path, demo_path, tmp_path_factory):
    """A server of the demo model, which a file's tests share."""
    server = Server(sluice_path, tmp_path_factory.mktemp("demo") / "log", "-m", demo_path, "-c", 2048)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def stage(sluice_path, puppet, tmp_path_factory):
    """Likewise, of the puppet."""
    server = Server(sluice_path, tmp_path_factory.mktemp("stage") / "log", "-m", puppet.path, "-c", 512)
    yield server
    server.stop()


@pytest.fixture
def serve(sluice_path, demo_path, tmp_path):
    """serve(*options) starts a server for this test alone."""
    servers = []

    def start(*options, model=demo_path, env=None):
        servers.append(Server(sluice_path, tmp_path / f"log{len(servers)}", "-m", model, *options, env=env))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
