import pytest

from tests import engines
from tests.server import servers

FLAGS = "--tool_call_parser=qwen", "--max_body_bytes=200kB", "--max_choices=8"


@pytest.fixture(scope="session")
def shared(tiny, tmp_path_factory):
    """One server process. Whatever its clients send, it has nothing to log."""
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as stderr, servers.process(tiny, *FLAGS, stderr=stderr) as (client, _):
        yield client
    assert log.read_text() == ""


@pytest.fixture
def client(shared):
    yield shared
    shared.wait_until_idle()


@pytest.fixture(scope="module")
def library(tiny):
    """An engine in this process, with the server's sizes and so with its compiled programs."""
    with engines.make(tiny) as engine:
        yield engine
