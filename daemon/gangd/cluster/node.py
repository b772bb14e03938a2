"""A machine, and the room that is taken on it."""

from enum import StrEnum

from gangd.cluster.job import Bind
from gangd_schemas.events import DEFAULT_MAX_TASKS, NEVER, NodeJoined, Taint
from gangd_schemas.quantities import GPU, UNIT, Amounts, parse_amounts, parse_duration_ms

DEFAULT_LOST_AFTER_MS = 120_000


class Contact(StrEnum):
    HEARD = "Ready"
    SILENT = "Silent"
    LOST = "Lost"


class Node:
    """Its settings are what it reported of itself, under what an admin set."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reported: NodeJoined | None = None
        self.configured: NodeJoined | None = None
        self.contact = Contact.HEARD
        self.cordoned = False
        self.draining = False

        self.used: Amounts = {}
        self.gpu_used: dict[int, int] = {}
        self.binds: dict[Bind, None] = {}
        self.releasing: dict[Bind, None] = {}
        self.promised: dict[Bind, None] = {}
        self.ports: dict[int, int] = {}
        self.merge_settings()

    def merge_settings(self) -> None:
        self.capacity: Amounts = {}
        self.labels: dict[str, str] = {}
        self.max_tasks = DEFAULT_MAX_TASKS
        self.lease_ms: int | None = None
        self.lost_after_ms: int | None = DEFAULT_LOST_AFTER_MS
        self.address = self.name
        self.containers = True
        self.enforced = self.reported.enforced if self.reported else ()
        self.instance = self.reported.instance if self.reported else None
        taints: dict[tuple[str, str], Taint] = {}
        for layer in filter(None, (self.reported, self.configured)):
            self.capacity |= parse_amounts(layer.resources)
            self.labels |= layer.labels
            taints |= {(taint.key, taint.effect): taint for taint in layer.taints}
            self.address = layer.address or self.address
            if layer.max_tasks is not None:
                self.max_tasks = layer.max_tasks
            if layer.containers is not None:
                self.containers = layer.containers
            if layer.lease is not None:
                self.lease_ms = parse_duration_ms(layer.lease)
            if layer.lost_after is not None:
                never = layer.lost_after == NEVER
                self.lost_after_ms = None if never else parse_duration_ms(layer.lost_after)
        self.taints = tuple(taints.values())
        self.devices = self.capacity.get(GPU, 0) // UNIT

    @property
    def takes_tasks(self) -> bool:
        return self.contact is Contact.HEARD and not self.cordoned

    @property
    def status(self) -> str:
        if self.contact is not Contact.HEARD or not self.cordoned:
            return str(self.contact)
        return "Draining" if self.draining and self.binds else "Cordoned"

    def expels(self, bind: Bind) -> bool:
        constraints = bind.shape.constraints
        return self.draining or any(
            taint.effect == "NoExecute" and not constraints.tolerates(taint)
            for taint in self.taints
        )
