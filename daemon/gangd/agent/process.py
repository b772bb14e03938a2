"""The agent and the launcher as processes."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gangd import systemd
from gangd.agent.accounts import Accounts
from gangd.agent.agent import Agent
from gangd.agent.discovery import address_toward, discover
from gangd.agent.launcher import Launcher, LocalLauncher
from gangd.agent.output import OutputServer
from gangd.agent.remote import SOCKET_NAME, RemoteLauncher, listen
from gangd.agent.runner import ProcessRunner
from gangd.agent.store import OUTPUT_CAP_BYTES, RunStore
from gangd.children import READY, parent_gone
from gangd.mqtt.broker import Address, Broker
from gangd.mqtt.client import Client
from gangd.mqtt.link import MqttLink, admits_anonymous
from gangd.waiting import first_of, on_termination
from gangd_eventstore.folder import locked, make_private
from gangd_schemas.checks import check_event
from gangd_schemas.errors import GangdError
from gangd_schemas.events import NodeJoined, Taint
from gangd_schemas.names import NODE_PREFIX
from gangd_schemas.quantities import Quantity


@dataclass
class AgentSettings:
    name: str
    resources: Mapping[str, Quantity] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Taint] = ()
    address: str | None = None
    lease: str = "15s"
    lost_after: str | None = None
    grace_s: float = 10
    output_cap_bytes: int = OUTPUT_CAP_BYTES
    run_as: str | None = None
    uses_launcher: bool = False
    is_child: bool = False
    """Part of `gangd up`: tasks run as its user, and stop when it is told to."""


def _accounts(run_as: str | None, *, personal: bool = False) -> Accounts:
    if os.geteuid() == 0 and not personal:
        return Accounts(run_as or "nobody")
    if run_as:
        raise GangdError("--run-as needs root; this agent can run tasks only as its own user")
    return Accounts(None)


async def run_agent(data: Path, broker: Broker, settings: AgentSettings) -> None:
    async def vet(address: Address) -> None:
        if not broker.insecure and await admits_anonymous(broker, address):
            raise GangdError(
                f"the broker {address} admits anonymous clients, so anyone who can reach it could "
                "run commands here; see `gangd init`, or pass --insecure"
            )

    terminated = on_termination()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)
    client = Client(broker, sender=NODE_PREFIX + settings.name, link=MqttLink(broker, vet))
    check_event(NodeJoined(settings.name, {}))
    make_private(data)
    root = data.resolve() / f"agent-{settings.name}"
    with locked(root, "agent"):
        store = RunStore(root)
        launcher: Launcher = RemoteLauncher(data / SOCKET_NAME)
        if not settings.uses_launcher:
            launcher = LocalLauncher(_accounts(settings.run_as, personal=settings.is_child))
        abilities, machine = await launcher.abilities(), discover(settings.name, settings.resources)
        node = NodeJoined(
            settings.name,
            machine.resources,
            machine.labels | dict(settings.labels),
            tuple(settings.taints),
            lease=settings.lease,
            lost_after=settings.lost_after,
            address=settings.address or address_toward(broker.addresses[0]),
            containers=abilities.containers,
            enforced=abilities.enforced,
            instance=store.instance(),
        )
        check_event(node)
        runner = ProcessRunner(store, launcher, settings.grace_s, settings.output_cap_bytes)
        agent = Agent(client, runner, node, machine.devices)
        OutputServer(client, node.name, store, runner)

        async def until_stopped() -> None:
            await terminated.wait()
            if settings.is_child:
                runner.stops_are_losses = True
                await agent.give_up_tasks()

        jobs = [agent.run(), runner.run(), until_stopped(), systemd.supervised()]
        if settings.is_child:
            print(READY, flush=True)
            jobs.append(parent_gone())
        async with client:
            await first_of(*jobs)


async def run_launcher(data: Path, run_as: str | None) -> None:
    terminated = on_termination()
    make_private(data)
    async with await listen(LocalLauncher(_accounts(run_as)), data / SOCKET_NAME):
        await first_of(terminated.wait(), systemd.supervised())
