from tests.server.conftest import broker, client

__all__ = ["broker", "client"]
