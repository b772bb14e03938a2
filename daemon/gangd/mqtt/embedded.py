"""The broker of `gangd up` and `gangd demo`: amqtt on loopback, for one Unix user.

Run as `python -m gangd.mqtt.embedded CREDENTIALS`. It ends when its standard input closes.
"""

import hmac
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any

import uvloop
from amqtt.broker import Broker as Amqtt
from amqtt.errors import BrokerError
from amqtt.plugins.base import BaseAuthPlugin

from gangd.children import READY, parent_gone
from gangd.mqtt.broker import Broker


class OnePassword(BaseAuthPlugin):  # type: ignore[misc]
    """The password is long and random, so a slow hash would only delay each command."""

    async def authenticate(self, *, session: Any) -> bool:
        return hmac.compare_digest((session.password or "").encode(), self.config.password.encode())

    @dataclass
    class Config:
        password: str = ""


class _Server(Amqtt):  # type: ignore[misc]
    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Any
    ) -> None:
        """amqtt sends a new client what everyone else subscribes to, and drops the client if
        anyone subscribes meanwhile."""
        if any(each is session for each, _ in self._subscriptions.get(subscription[0], ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)


async def _serve(broker: Broker) -> None:
    (address,) = broker.addresses
    if not (broker.password and address.is_loopback):
        sys.exit("the embedded broker needs a password and a loopback address")
    server = _Server(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{address.host}:{address.port}"}},
            "plugins": {"gangd.mqtt.embedded.OnePassword": {"password": broker.password}},
            # Every client has a new id, so sessions that are kept would pile up.
            "session_expiry_interval": 60,
        }
    )
    try:
        await server.start()
    except BrokerError as error:
        sys.exit(f"the embedded broker cannot listen on port {address.port}: {error}")
    print(READY, flush=True)
    await parent_gone()
    # A clean shutdown has nothing to save, and waits for every client.
    os._exit(0)


if __name__ == "__main__":
    logging.disable()
    uvloop.run(_serve(Broker.from_file(sys.argv[1])))
