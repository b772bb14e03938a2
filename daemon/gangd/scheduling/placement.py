"""Finding nodes and devices for a set of tasks, all or none."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from gangd.cluster.shape import Shape
from gangd.scheduling.layout import Mask, Request, both
from gangd.scheduling.need import Demand
from gangd.scheduling.policy import Policy
from gangd.scheduling.room import Room, tightest_devices

_MOST_ORDERS = 6
_MOST_TASKS_SEARCHED = 48
_MOST_SEARCH_STEPS = 600


class Slot(NamedTuple):
    """Room taken on one node. A slot with devices is for one task."""

    request: Request
    row: int
    tasks: int
    gpus: tuple[int, ...] = ()


Fill = Callable[[Room, Request, int, Mask | None], list[Slot]]
"""Takes room for up to so many tasks of one shape, on the masked nodes."""


def take(room: Room, slot: Slot) -> Slot:
    room.change(slot.row, slot.request, slot.tasks, slot.gpus)
    return slot


def give_back(room: Room, slots: Iterable[Slot]) -> None:
    for slot in slots:
        room.change(slot.row, slot.request, -slot.tasks, slot.gpus)


def fill_rows(
    room: Room,
    request: Request,
    count: int,
    offers: Iterable[tuple[int, int]],
    devices: Callable[[int], tuple[int, ...]] | None = None,
) -> list[Slot]:
    """Take from each (row, most tasks) in turn, until the count is reached."""
    slots: list[Slot] = []
    for row, most in offers:
        tasks = min(most, count)
        if request.shape.gpu:
            for _ in range(tasks):
                free = room.gpus[row].tolist()
                gpus = devices(row) if devices else tightest_devices(free, request.shape)
                slots.append(take(room, Slot(request, row, 1, gpus)))
        elif tasks:
            slots.append(take(room, Slot(request, row, tasks)))
        count -= tasks
        if not count:
            break
    return slots


def fill_in_order(room: Room, request: Request, count: int, within: Mask | None) -> list[Slot]:
    """For when only the fit matters."""
    copies = room.copies(request)
    rows = np.flatnonzero(copies if within is None else copies * within)[:count]
    return fill_rows(room, request, count, zip(rows.tolist(), copies[rows].tolist(), strict=True))


def capacity_for(room: Room, request: Request, within: Mask | None) -> int:
    copies = room.copies(request)
    return int((copies if within is None else copies[within]).sum())


class Placer:
    """Places demands in one room. After a failure, `proven` says that no placement exists."""

    def __init__(self, policy: Policy, room: Room, fill: Fill, *, alone: bool = False) -> None:
        self._policy = policy
        self.room = room
        self._fill = fill
        self._alone = alone
        self._steps_left = 0
        self.proven = True

    def place(self, demand: Demand, within: Mask | None = None) -> list[Slot] | None:
        """Takes the room, or leaves it as it was."""
        room = self.room
        wanted = [(room.layout.request(shape), count) for shape, count in demand]
        if len(wanted) == 1 and wanted[0][1] == 1 and not demand[0][0].is_social:
            return self._fill(room, wanted[0][0], 1, within) or None
        capacities = {request: capacity_for(room, request, within) for request, _ in wanted}
        if any(capacities[request] < count for request, count in wanted):
            return None
        if len(wanted) > 1 and room.surely_lacks(wanted):
            return None
        wanted.sort(key=lambda entry: capacities[entry[0]])
        for fill in dict.fromkeys((self._fill, fill_in_order)):
            for order in islice(permutations(wanted), _MOST_ORDERS):
                if slots := self._place_in_order(order, within, fill):
                    return slots
        if len(wanted) == 1 and self._alone:
            return None
        return self._search(wanted, within)

    def _place_in_order(
        self, order: Sequence[tuple[Request, int]], within: Mask | None, fill: Fill
    ) -> list[Slot] | None:
        slots: list[Slot] = []
        for request, count in order:
            social = request.shape.is_social
            for step in [1] * count if social else [count]:
                allowed = self._beside(request.shape, slots, within) if social else within
                filled = fill(self.room, request, step, allowed)
                slots += filled
                if sum([slot.tasks for slot in filled]) < step:
                    give_back(self.room, slots)
                    return None
        return slots

    def _beside(self, shape: Shape, slots: list[Slot], within: Mask | None) -> Mask | None:
        placed = [(slot.request.shape, slot.row) for slot in slots]
        for plugin in self._policy.filter_beside:
            within = both(within, plugin.filter_beside(shape, placed, alone=self._alone))
        return within

    def _search(self, wanted: list[tuple[Request, int]], within: Mask | None) -> list[Slot] | None:
        """Backtrack over every placement, as far as a fixed number of steps goes."""
        if sum(count for _, count in wanted) > _MOST_TASKS_SEARCHED:
            self.proven = False
            return None
        self._steps_left = _MOST_SEARCH_STEPS
        slots: list[Slot] = []
        # A task with affinity may need the others to be placed before it.
        wanted = sorted(wanted, key=lambda entry: bool(entry[0].shape.affinity))
        if self._extend(slots, wanted, within, 0):
            return slots
        self.proven &= self._steps_left > 0
        return None

    def _extend(
        self, slots: list[Slot], wanted: list[tuple[Request, int]], within: Mask | None, first: int
    ) -> bool:
        if not wanted:
            return True
        room = self.room
        if any(capacity_for(room, request, within) < count for request, count in wanted):
            return False
        (request, count), *later = wanted
        rest = [(request, count - 1), *later] if count > 1 else later
        for slot in self._choices(slots, wanted, within, first):
            self._steps_left -= 1
            if self._steps_left <= 0:
                return False
            slots.append(take(room, slot))
            if self._extend(slots, rest, within, slot.row if count > 1 else 0):
                return True
            give_back(room, [slots.pop()])
        return False

    def _choices(
        self, slots: list[Slot], wanted: list[tuple[Request, int]], within: Mask | None, first: int
    ) -> Iterable[Slot]:
        """Tasks of one shape take rows in rising order. Of nodes that are alike, one is tried."""
        room, request = self.room, wanted[0][0]
        if request.shape.is_social:
            within = self._beside(request.shape, slots, within)
        fitting = room.copies(request) > 0
        rows = np.flatnonzero(fitting if within is None else fitting & within)
        masks = [other.allowed for other, _ in wanted if other.allowed is not None]
        social = any(other.shape.is_social for other, _ in wanted)
        seen = set()
        for row in rows[rows >= first].tolist():
            free = room.gpus[row].tolist()
            kind = (*room.free[:, row].tolist(), *sorted(free), *(mask[row] for mask in masks))
            if kind in seen and not social:
                continue
            seen.add(kind)
            if request.fraction:
                for left in sorted({left for left in free if left >= request.fraction}):
                    yield Slot(request, row, 1, (free.index(left),))
            else:
                yield Slot(request, row, 1, tightest_devices(free, request.shape))
