from contextlib import ExitStack

import pytest

from tests.server.wire import Wire, embedded_broker, serve
from tests.support.processes import Services


@pytest.fixture
def broker(services):
    return services.tuned_mosquitto()


@pytest.fixture
def client(broker):
    with Wire(broker.port) as wire:
        yield wire


@pytest.fixture(scope="package", params=["mosquitto", "amqtt"])
def wire(request, tmp_path_factory):
    """One daemon for many tests, each of which keeps to names of its own."""
    folder = tmp_path_factory.mktemp(request.param)
    with ExitStack() as stack:
        if request.param == "amqtt":
            port, password = stack.enter_context(embedded_broker(folder))
            services = stack.enter_context(Services(folder))
            url = f"mqtt://admin:{password}@127.0.0.1:{port}"
        else:
            services = stack.enter_context(Services(folder))
            broker = services.tuned_mosquitto()
            port, password, url = broker.port, None, broker.url
        wire = stack.enter_context(Wire(port, password))
        wire.daemon = serve(services, url)
        wire.until_online()
        yield wire
