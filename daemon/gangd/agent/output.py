"""Answering requests for tasks' output, a bounded chunk at a time."""

import asyncio
from contextlib import suppress

import msgspec

from gangd.agent.runs import RunKey, Runner
from gangd.agent.store import RunStore
from gangd.mqtt.client import Client
from gangd_schemas.desired import LogsWanted
from gangd_schemas.errors import RefusedError
from gangd_schemas.names import ADMIN
from gangd_schemas.queries import LogChunk, LogsSent

CHUNK_BYTES = 256 * 2**10
# Shorter than the time after which a client asks again.
_HOLD_S = 0.4
_POLL_S = 0.02
_MOST_HELD = 200


class OutputServer:
    def __init__(self, client: Client, node: str, store: RunStore, runner: Runner) -> None:
        self._client = client
        self._store = store
        self._runner = runner
        self._held: set[asyncio.Task[None]] = set()
        client.listen(client.topics.node_logs(node), self._on_request)

    def _on_request(self, payload: bytes) -> None:
        if len(self._held) < _MOST_HELD:
            task = asyncio.ensure_future(self._answer(payload))
            self._held.add(task)
            task.add_done_callback(self._held.discard)

    async def _answer(self, payload: bytes) -> None:
        with suppress(msgspec.DecodeError):
            wanted, loop = msgspec.json.decode(payload, type=LogsWanted), asyncio.get_running_loop()
            until_s = loop.time() + _HOLD_S * wanted.query.wait
            while (
                not (sent := self._read(wanted)).denied
                and not sent.chunks
                and loop.time() < until_s
            ):
                await asyncio.sleep(_POLL_S * (1 + len(wanted.query.cursors) / 16))
            self._client.tell(sent)

    def _read(self, wanted: LogsWanted) -> LogsSent:
        chunks = []
        cursors = wanted.query.cursors
        for cursor in cursors:
            key = RunKey(wanted.query.job, cursor.task, cursor.bind, cursor.bound_ms)
            try:
                folder = self._store.find(key)
            except RefusedError:
                return LogsSent(wanted.ticket, denied=True)
            if folder is None or (facts := folder.facts()) is None:
                continue
            if wanted.reader not in (ADMIN, facts.owner):
                return LogsSent(wanted.ticket, denied=True)
            is_over = bool(self._runner.runs.get(key) or folder.outcome())
            share = CHUNK_BYTES // len(cursors)
            offset, data = folder.read_output(cursor.offset, share)
            if data or is_over:
                chunks.append(
                    LogChunk(key.task, key.bind, offset, data, is_over and len(data) < share)
                )
        return LogsSent(wanted.ticket, tuple(chunks))
