import pytest
from toy_server import Toy

from vestige.servers import client


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS", (0, 0))
    started = []
    yield lambda *args, **options: started.append(Toy(*args, **options)) or started[-1]
    for server in started:
        server.shutdown()
        server.server_close()
