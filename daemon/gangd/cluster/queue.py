"""A queue in the tree of queues."""

from __future__ import annotations

from gangd.cluster.job import Job
from gangd.cluster.shape import tally
from gangd_schemas.events import QueueConfigured
from gangd_schemas.quantities import Amounts, parse_amounts


class Queue:
    """The three totals cover the queues below it too. `allocated` includes `releasing`."""

    def __init__(self, spec: QueueConfigured) -> None:
        self.name = spec.name
        self.path: tuple[Queue, ...] = (self,)
        """This queue, then its parent, and so on."""
        self.children: list[Queue] = []
        self.allocated: Amounts = {}
        self.releasing: Amounts = {}
        self.promised: Amounts = {}
        self.running: dict[Job, None] = {}
        """Its own jobs that hold room."""
        self.running_priorities: dict[int, int] = {}
        self.last_bind = 0
        self.configure(spec)

    def configure(self, spec: QueueConfigured) -> None:
        self.spec = spec
        self.capability = parse_amounts(spec.capability)
        self.guarantee = parse_amounts(spec.guarantee)
        self.deserved = parse_amounts(spec.deserved)

    @property
    def height(self) -> int:
        return 1 + max((child.height for child in self.children), default=0)

    def committed(self, name: str) -> int:
        """What it will hold once its evictions finish and its promises are kept."""
        return (
            self.allocated.get(name, 0) - self.releasing.get(name, 0) + self.promised.get(name, 0)
        )

    def charged(self, name: str) -> int:
        """What a new bind must fit beside: the larger of now and later."""
        return max(self.allocated.get(name, 0), self.committed(name))

    def count_running(self, job: Job, sign: int) -> None:
        if sign > 0:
            self.running[job] = None
        else:
            del self.running[job]
        tally(self.running_priorities, job.priority, sign)

    def subtree(self) -> list[Queue]:
        return [self, *(queue for child in self.children for queue in child.subtree())]
