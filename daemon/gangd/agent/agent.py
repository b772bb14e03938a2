"""Converging on the desired state, and reporting what the daemon does not yet know.

Each pass compares the whole desired state with the whole of what runs, so a message that is lost,
repeated or late can delay work but cannot lose or double it.
"""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from gangd.agent.environment import Host, key_of, launch_for
from gangd.agent.runs import LOST, STOPPED, Outcome, RunKey, Runner
from gangd.mqtt.client import Client
from gangd.waiting import Signal, first_of
from gangd_schemas.desired import DesiredJob, DesiredRole, DesiredState, DesiredTask
from gangd_schemas.errors import GangdError
from gangd_schemas.events import NodeJoined, TaskEvent, TaskFinished, TaskStarted
from gangd_schemas.quantities import parse_duration_ms
from gangd_schemas.queries import Heartbeat

_CONFIRM_WITHIN_S = 0.3
_JOIN_AGAIN_S = 3.0

log = logging.getLogger("gangd")
_decode_state = msgspec.json.Decoder(DesiredState).decode


class _Wanted(NamedTuple):
    job: DesiredJob
    role: DesiredRole
    task: DesiredTask

    @property
    def runs_something(self) -> bool:
        return bool(self.role.command or self.role.image)


class Agent:
    def __init__(
        self, client: Client, runner: Runner, node: NodeJoined, host: Host | None = None
    ) -> None:
        self._client = client
        self._runner = runner
        self._node, self._host = node, host or Host()
        self._received: DesiredState | None = None
        self._applied: DesiredState | None = None
        self._wanted: dict[RunKey, _Wanted] = {}
        self._never_started: dict[RunKey, Outcome] = {}
        self._reported: dict[RunKey, type[TaskEvent]] = {}
        self._joined: tuple[str, int] | None = None
        """The epoch and `seq` of this process's join. Older desired states are stale."""
        self._changed = Signal()
        self._is_dirty = self._is_leaving = False
        runner.on_change = self._note_change
        client.listen(client.topics.node(node.name), self._on_state)

    async def run(self) -> None:
        await first_of(self._keep_joined(), self._beat(), self._converge(), self._report())

    @property
    def has_joined(self) -> bool:
        return self._joined is not None

    def rejoin_as(self, node: NodeJoined, host: Host) -> None:
        self._node, self._host, self._joined = node, host, None
        self._client.changed.fire()

    async def give_up_tasks(self) -> None:
        """Stop everything, and have it requeued. `run` must still be going."""
        self._is_leaving = True
        self._note_change()
        while None in self._runner.runs.values():
            await self._changed.wait()

    def _note_change(self) -> None:
        self._is_dirty = True
        self._changed.fire()

    def _on_state(self, payload: bytes) -> None:
        with suppress(msgspec.DecodeError):
            state, held = _decode_state(payload), self._received
            if held is None or held.epoch != state.epoch or held.version <= state.version:
                self._received = state
                self._note_change()
                self._client.changed.fire()

    def _current(self) -> DesiredState | None:
        state = self._received
        if state and self._joined and (state.epoch, state.version) >= self._joined:
            return state if state.epoch == self._joined[0] else None
        return None

    def _is_ours(self, state: DesiredState) -> bool:
        return state.joined and state.instance == self._node.instance

    async def _keep_joined(self) -> None:
        """Join at the start, after a restore, and if the daemon no longer knows this node."""
        client, warned = self._client, False
        while True:
            client.raise_if_stopped()
            epoch, state = client.status.epoch, self._current()
            known = (
                self._joined and self._joined[0] == epoch and (not state or self._is_ours(state))
            )
            if epoch is None or known:
                await client.changed.wait()
                continue
            node = self._node
            (reply,) = await client.send_all([replace(node, epoch=epoch)], patient=False)
            if node is not self._node:
                continue
            if reply.seq:
                log.info("joined as %s", self._node.name)
                self._joined, warned = (epoch, reply.seq), False
                self._note_change()
            elif reply.error and (reply.error.retry or reply.error.code == "stale"):
                if not warned:
                    log.warning("cannot join yet: %s", reply.error.message)
                warned = True
                self._send_heartbeat()
                await asyncio.sleep(_JOIN_AGAIN_S)
            else:
                raise GangdError(f"cannot join: {reply.error and reply.error.message}")

    def _send_heartbeat(self) -> None:
        state = self._current()
        epoch, version = (state.epoch, state.version) if state else self._joined or ("-", 0)
        self._client.tell(
            Heartbeat(self._node.name, epoch, version if state else 0, self._node.instance)
        )

    async def _beat(self) -> None:
        """A third of the lease apart, and soon after any new state or connection."""
        client, loop = self._client, asyncio.get_running_loop()
        interval_s = parse_duration_ms(self._node.lease or 15) / 3000
        while True:
            self._send_heartbeat()
            confirmed, due_s = (self._received, client.connections), loop.time() + interval_s
            await asyncio.sleep(min(_CONFIRM_WITHIN_S, interval_s))
            while loop.time() < due_s and confirmed == (self._received, client.connections):
                await client.changed.wait(due_s - loop.time())

    async def _converge(self) -> None:
        while True:
            while not self._is_dirty:
                await self._changed.wait()
            self._is_dirty = False
            if self._is_leaving:
                for key in self._runner.runs:
                    self._runner.stop(key)
            elif state := self._current():
                self._adopt(state)
                await self._reconcile()
            self._changed.fire()

    def _adopt(self, state: DesiredState) -> None:
        if state is self._applied:
            return
        if self._applied and self._applied.epoch != state.epoch:
            self._reported.clear()
        self._applied = state
        self._wanted = {
            key_of(job, task): _Wanted(job, role, task)
            for job in (state.jobs if self._is_ours(state) else ())
            for role in job.roles
            for task in role.tasks
        }
        self._reported = {k: v for k, v in self._reported.items() if k in self._wanted}
        self._never_started = {k: v for k, v in self._never_started.items() if k in self._wanted}

    async def _reconcile(self) -> None:
        runner, launches = self._runner, []
        stale = [key for key in runner.runs if key not in self._wanted]
        for key in stale:
            if runner.runs[key]:
                runner.retire(key)
            else:
                runner.stop(key)
        for key, wanted in self._wanted.items():
            if key in runner.runs:
                if wanted.task.stop:
                    runner.stop(key)
            elif key not in self._never_started:
                if outcome := self._outcome_without_starting(key, wanted):
                    self._never_started[key] = outcome
                elif wanted.runs_something:
                    launches.append(launch_for(self._node.name, self._host, *wanted))
        # The daemon has given away the room of stale runs, which may still be using it.
        if launches and not any(key in runner.runs for key in stale):
            await runner.start(launches)

    def _outcome_without_starting(self, key: RunKey, wanted: _Wanted) -> Outcome | None:
        if wanted.runs_something and (earlier := self._runner.retired_outcome(key)):
            return earlier
        if wanted.task.stop:
            return Outcome(STOPPED)
        return LOST if wanted.task.started and wanted.runs_something else None

    def _news(self, epoch: str) -> dict[RunKey, TaskEvent]:
        news: dict[RunKey, TaskEvent] = {}
        for key, wanted in self._wanted.items():
            reported = self._reported.get(key)
            outcome = self._runner.runs.get(key) or self._never_started.get(key)
            has_started = key in self._runner.runs or not wanted.runs_something
            if reported is TaskFinished or not (outcome or has_started):
                continue
            if not outcome and (reported or wanted.task.started):
                continue
            which = {"job": key.job, "task": key.task, "bind": key.bind, "epoch": epoch}
            kind, fields = (TaskFinished, asdict(outcome)) if outcome else (TaskStarted, {})
            news[key] = msgspec.convert(
                {**which, **fields, "submitted": wanted.job.submitted}, kind
            )
        return news

    async def _report(self) -> None:
        while True:
            state = self._applied
            if state is None or not (news := self._news(state.epoch)):
                await self._changed.wait()
                continue
            # A refusal is final too: it means that the daemon has no use for the report.
            await self._client.send_all(list(news.values()))
            if self._applied and self._applied.epoch == state.epoch:
                self._reported.update({key: type(event) for key, event in news.items()})
