"""The engine and its log, kept in step: a round is folded, then committed or wholly undone."""

import logging
import time
from collections.abc import Callable

from gangd.cluster.state import Cluster
from gangd.engine import CycleError, Engine
from gangd.history.log import load_state, rows_of, snapshot_is_due, snapshot_of
from gangd.scheduling.policy import Policy
from gangd.server.intake import Refusals
from gangd_eventstore.schema import LogWriteError
from gangd_eventstore.writer import Batch, LogWriter
from gangd_schemas.base import Record
from gangd_schemas.errors import RefusedError
from gangd_schemas.records import CycleFailed

_RETRY_CYCLE_MS = 10_000
_RETRY_WRITE_MS = 1_000

log = logging.getLogger("gangd")


def steady_clock(not_before_ms: int) -> Callable[[], int]:
    """Starts at the wall clock and ignores its later steps, so that no step ends a job early."""

    def elapsed_ms() -> int:
        return time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)) // 10**6

    offset_ms = max(time.time_ns() // 10**6, not_before_ms) - elapsed_ms()
    return lambda: offset_ms + elapsed_ms()


class Ledger:
    def __init__(self, writer: LogWriter, policy: Policy) -> None:
        self.writer = writer
        self.policy = policy
        with writer.reader() as reader:
            self.epoch: str = reader.meta("epoch")
            self.first_seq = reader.first_seq
            self.published_cursor = int(reader.meta("published"))
            self.refusals = Refusals(reader.query("SELECT * FROM refusals ORDER BY rowid"))
        self.cycle_error: str | None = None
        self.write_error: str | None = None
        self._retry_ms = 0
        self._is_spoilt = False
        self._load()

    @property
    def cluster(self) -> Cluster:
        return self.engine.cluster

    @property
    def problem(self) -> str | None:
        return self.write_error or self.cycle_error

    @property
    def due_ms(self) -> int | None:
        """When a round is needed even if no message comes."""
        if self.problem:
            return self._retry_ms
        scheduler = self.engine.scheduler
        return (
            0
            if scheduler.unsettled or scheduler.policy is not self.policy
            else scheduler.next_timer_ms
        )

    def _load(self) -> None:
        with self.writer.reader() as reader:
            self.engine = Engine(load_state(reader), self.policy)
            (self._snapshot_seq,) = reader.query("SELECT coalesce(max(seq), 0) FROM snapshots")[0]
        self.committed_seq, self.last_published = self.cluster.seq, self.cluster.last_published
        self._is_spoilt = False

    def use_policy(self, policy: Policy) -> None:
        self.policy, self._retry_ms = policy, 0

    def unwritable(self, now_ms: int) -> RefusedError | None:
        """After a failed append, events are refused for a while rather than folded and undone."""
        if self.write_error and now_ms < self._retry_ms:
            return RefusedError("unavailable", self.write_error, retry=True)
        return None

    def decide(self, now_ms: int) -> list[Record]:
        """Run a cycle if there is cause to, and return the round's records."""
        engine = self.engine
        events_end = engine.cluster.seq
        has_events = events_end > self.committed_seq
        if not has_events and ((due_ms := self.due_ms) is None or due_ms > now_ms):
            return []
        try:
            engine.run_cycle(now_ms)
        except CycleError as error:
            self._is_spoilt = engine.cluster.seq > events_end
            self._retry_ms = now_ms + _RETRY_CYCLE_MS
            is_news, self.cycle_error = str(error) != self.cycle_error, str(error)
            if is_news:
                log.error("%s; its decisions are undone", error, exc_info=error.__cause__)
            records = engine.drain()
            self.engine = Engine(engine.cluster, self.policy)
            if has_events or is_news:
                records.append(CycleFailed(str(error), seq=events_end + 1, time_ms=now_ms))
                engine.cluster.seq, engine.cluster.time_ms = events_end + 1, now_ms
            return records
        self.cycle_error = None
        return engine.drain()

    async def commit(self, records: list[Record], batch: Batch, cursor: int, now_ms: int) -> bool:
        """False if nothing could be written. Either way, the state is then the log's."""
        batch.rows = rows_of(records)
        if cursor != self.published_cursor:
            batch.meta["published"] = cursor
        if records and not self._is_spoilt and snapshot_is_due(self.cluster, self._snapshot_seq):
            batch.snapshot = snapshot_of(self.cluster)
        if self.write_error:
            # An empty transaction would succeed on a full disk.
            batch.meta["written_ms"] = now_ms
        try:
            await self.writer.append(batch)
        except LogWriteError as error:
            if str(error) != self.write_error:
                log.error("%s; events are refused until that is mended", error)
            self.write_error, self._retry_ms = str(error), now_ms + _RETRY_WRITE_MS
            if records or self._is_spoilt:
                self._load()
            return False
        if self.write_error:
            log.warning("the log can be written again")
        self.write_error, self.published_cursor = None, cursor
        self.epoch = str(batch.meta.get("epoch", self.epoch))
        self.refusals.remember(batch.refusals)
        if batch.snapshot:
            self._snapshot_seq = batch.snapshot[0]
        self.mend()
        self.committed_seq, self.last_published = self.cluster.seq, self.cluster.last_published
        return True

    def mend(self) -> None:
        """Take out of the state what a failed cycle had folded."""
        if self._is_spoilt:
            self._load()
