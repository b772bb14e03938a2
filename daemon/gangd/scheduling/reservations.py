"""Keeping room for the first blocked job, so that smaller ones cannot overtake it for ever.

A reservation is worked out afresh in each cycle, and only if a job behind it could start. It is
dated where time limits say when the room will be free: jobs that end by then may borrow the room.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from gangd.cluster.job import Bind, Job
from gangd.cluster.queue import Queue
from gangd.scheduling.fitting import Fitting
from gangd.scheduling.layout import SLOTS, Floats, Ints, Mask, Request
from gangd.scheduling.need import Need
from gangd.scheduling.placement import Slot, fill_rows
from gangd.scheduling.quota import over_capability
from gangd.scheduling.room import Room
from gangd_schemas.quantities import Amounts
from gangd_schemas.records import JobFirstInLine

if TYPE_CHECKING:
    from gangd.scheduling.cycle import Cycle


def _ends_in_order(jobs: Iterable[Job]) -> Iterator[tuple[int, list[Bind]]]:
    """The running tasks that have a time limit, grouped by when it is up."""
    ends: list[tuple[int, Job, Bind | None]] = []
    for job in jobs:
        if job.time_limit_ms is None or job.started_ms is None:
            continue
        if job.spec.array:
            ends += [(bind.time_ms + job.time_limit_ms, job, bind) for bind in job.binds.values()]
        else:
            ends.append((job.started_ms + job.time_limit_ms, job, None))
    ends.sort(key=itemgetter(0))
    for end_ms, due in groupby(ends, key=itemgetter(0)):
        binds = [b for _, job, one in due for b in ([one] if one else job.binds.values())]
        yield end_ms, [bind for bind in binds if not bind.stopping]


@dataclass
class _Held:
    start_ms: int | None
    spare: Room
    """The idle room that the holder will not need."""


class _Reservation:
    def __init__(self, cycle: Cycle, job: Job, need: Need) -> None:
        self._cycle = cycle
        self.job = job
        self._need = need

    def _holds_undated(self) -> bool:
        holds = [
            hold for p in self._cycle.policy.hold if (hold := p.hold(self.job)) and hold.active
        ]
        for hold in holds:
            self._cycle.wake_at(hold.until_ms)
        return bool(holds)

    def ends_in_time(self, job: Job, start_ms: int | None) -> bool:
        if start_ms is None or job.time_limit_ms is None:
            return False
        fresh = job.started_ms is None or job.spec.array
        return (
            self._cycle.now_ms if fresh else job.started_ms or 0
        ) + job.time_limit_ms <= start_ms


class _RoomReservation(_Reservation):
    @cached_property
    def held(self) -> _Held | None:
        snapshot = self._cycle.snapshot
        if self._cycle.cluster.time_limited and (dated := self._dated()):
            return dated
        if not self._holds_undated():
            return None
        room = snapshot.usable.copy()
        if not self._fitting(room).place(self._fill_from_idle, preferred=False):
            return None
        idle, usable = snapshot.idle, snapshot.usable
        spare = idle.copy()
        spare.limit_to(idle.free - usable.free + room.free, idle.gpus - usable.gpus + room.gpus)
        return _Held(None, spare)

    def _fitting(self, room: Room) -> Fitting:
        return Fitting(self._cycle.policy, self.job, self._need, room)

    def _dated(self) -> _Held | None:
        cycle = self._cycle
        room = cycle.snapshot.future.copy()
        columns = room.layout.columns
        # Totals rule most moments out, without a pass over the nodes for each.
        totals = np.maximum(room.free, 0).sum(axis=1, dtype=np.float64).tolist()
        short = {
            n: a - int(totals[columns[n]] * (1 + 1e-9)) for n, a in self._need.least.items() if a
        }
        for end_ms, binds in _ends_in_order(cycle.cluster.time_limited):
            for bind in binds:
                room.release(bind)
                for name, amount in bind.shape.requests:
                    if name in short:
                        short[name] -= amount
            if max(short.values(), default=0) > 0:
                continue
            if self._fitting(room).place(self._fill_from_released, preferred=False):
                spare = cycle.snapshot.idle.copy()
                spare.limit_to(room.free, room.gpus)
                return _Held(end_ms, spare)
        return None

    def _fill_from_released(
        self, room: Room, request: Request, count: int, within: Mask | None
    ) -> list[Slot]:
        """Prefer what is busy now, which leaves the most idle room to others."""
        idle = self._cycle.snapshot.idle
        gained = room.copies(request) - idle.copies(request)
        return self._fill(room, request, count, within, gained, gained, most_idle=False)

    def _fill_from_idle(
        self, room: Room, request: Request, count: int, within: Mask | None
    ) -> list[Slot]:
        """Keep what already fits, then the nodes that are nearest to fitting one more."""
        idle = self._cycle.snapshot.idle
        now = idle.copies(request)
        takes = [take for take in request.takes if take[0] != SLOTS] or request.takes
        nearness = sum(np.minimum(idle.free[c] / amount - now, 1) for c, amount in takes)
        return self._fill(room, request, count, within, now, np.asarray(nearness), most_idle=True)

    def _fill(
        self,
        room: Room,
        request: Request,
        count: int,
        within: Mask | None,
        first: Ints,
        preference: Ints | Floats,
        *,
        most_idle: bool,
    ) -> list[Slot]:
        idle_gpus, shape = self._cycle.snapshot.idle.gpus, request.shape

        def devices(row: int) -> tuple[int, ...]:
            fitting = np.flatnonzero(room.gpus[row] >= shape.per_device).tolist()
            fitting.sort(key=lambda device: idle_gpus[row, device] * (-1 if most_idle else 1))
            return tuple(fitting[: shape.devices])

        order = np.argsort(-preference, kind="stable")
        if within is not None:
            order = order[within[order]]
        slots: list[Slot] = []
        for most in (first, None):
            copies = room.copies(request)
            offers = (copies if most is None else np.minimum(copies, most))[order]
            rows = order[offers > 0][:count].tolist()
            sizes = offers[offers > 0][:count].tolist()
            filled = fill_rows(room, request, count, zip(rows, sizes, strict=True), devices)
            slots += filled
            count -= sum(slot.tasks for slot in filled)
            if not count:
                break
        return slots


class _QuotaReservation(_Reservation):
    """For a job that waits for its queue's capability, and so has no use for nodes yet."""

    def __init__(self, cycle: Cycle, job: Job, need: Need, level: Queue) -> None:
        super().__init__(cycle, job, need)
        self.level = level

    @cached_property
    def held(self) -> tuple[int | None, Amounts] | None:
        """Its start, and how much of the capability it will not need."""
        level, least = self.level, self._need.least
        spare = {
            name: limit - level.committed(name) - least[name]
            for name, limit in level.capability.items()
            if least.get(name)
        }
        later = dict(spare)
        for end_ms, binds in _ends_in_order(j for q in level.subtree() for j in q.running):
            for name, amount in (request for bind in binds for request in bind.shape.requests):
                if name in later:
                    later[name] += amount
            if min(later.values(), default=0) >= 0:
                return end_ms, later
        return (None, spare) if self._holds_undated() else None

    def spare_for(self, job: Job) -> Amounts | None:
        if job is self.job or self.level not in job.queue.path or self.held is None:
            return None
        return None if self.ends_in_time(job, self.held[0]) else self.held[1]


class Reservations:
    """One for room in the cluster, and one for each capability that a job waits on."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._room: _RoomReservation | None = None
        self._quotas: dict[Queue, _QuotaReservation] = {}
        self._limited_at = -1
        self.may_apply = False

    @property
    def holders(self) -> list[Job]:
        found = [self._room, *self._quotas.values()]
        return [reservation.job for reservation in found if reservation and reservation.held]

    @property
    def holds_room(self) -> bool:
        return bool(self._room and self._room.held)

    def offer(self, job: Job) -> None:
        """Reserve for a job that was just blocked, unless one before it was."""
        cycle = self._cycle
        if self._room and not any(level.capability for level in job.queue.path):
            return
        cohort = cycle.backlog.cohort_of[job]
        if cohort in cycle.held_back or not self.could_serve(job):
            return
        need = cohort.need
        if (excess := over_capability(job.queue, need.least)) and excess.queue:
            if excess.queue in self._quotas:
                return
            self._quotas[excess.queue] = _QuotaReservation(cycle, job, need, excess.queue)
        elif self._room or cycle.fits_idle(job):
            return
        else:
            self._room = _RoomReservation(cycle, job, need)
        self.may_apply = True
        if job.first_in_line_ms is None:
            cycle.journal.decide(JobFirstInLine(job.name))

    def could_serve(self, job: Job) -> bool:
        """Whether a plugin would grant it a reservation, and waiting could bring it the room."""
        cycle = self._cycle
        cohort = cycle.backlog.cohort_of[job]
        if cohort.is_surplus or not job.can_bind:
            return False
        if not any(plugin.hold(job) for plugin in cycle.policy.hold):
            return False
        version = cycle.cluster.layout_version
        if cohort.reservable[0] != version or cohort.need.is_social:
            fits = Fitting(cycle.policy, job, cohort.need, cycle.snapshot.usable).fits()
            cohort.reservable = (version, fits)
        return cohort.reservable[1]

    def _spare_for(self, job: Job) -> Room | None:
        reservation = self._room
        if reservation is None or reservation.job is job or reservation.held is None:
            return None
        if reservation.ends_in_time(job, reservation.held.start_ms):
            return None
        spare, idle = reservation.held.spare, self._cycle.snapshot.idle
        if self._limited_at != self._cycle.commits:
            spare.limit_to(idle.free, idle.gpus)
            self._limited_at = self._cycle.commits
        return spare

    def room_for(self, job: Job) -> Room:
        """The idle room that a job may take without delaying the reservation."""
        return self._spare_for(job) or self._cycle.snapshot.idle

    def future_room_for(self, job: Job) -> Room:
        future, spare = self._cycle.snapshot.future, self._spare_for(job)
        if spare is None:
            return future
        # Room that is being released is kept for the holder too.
        return spare.copy()

    def keeps_quota_from(self, job: Job, amounts: Amounts) -> bool:
        for reservation in self._quotas.values():
            spare = reservation.spare_for(job) or {}
            if any(amounts.get(name, 0) > max(left, 0) for name, left in spare.items()):
                return True
        return False

    def note_commit(self, job: Job, amounts: Amounts) -> None:
        for reservation in self._quotas.values():
            spare = reservation.spare_for(job) or {}
            for name in spare:
                spare[name] -= amounts.get(name, 0)

    def expected_start_ms(self, job: Job) -> int | None:
        if self._room and self._room.job is job and self._room.held:
            return self._room.held.start_ms
        starts = (r.held[0] for r in self._quotas.values() if r.job is job and r.held)
        return next(starts, None)
