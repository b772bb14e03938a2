"""Which shapes of GPU task are common, judging by those submitted so far."""

from gangd.cluster.shape import Shape

_TYPICAL_SHAPES = 96
_SHAPES_KEPT = 2_000
_TASKS_REMEMBERED = 100_000


class Workload:
    def __init__(self) -> None:
        self.seen: dict[Shape, int] = {}
        self.typical: tuple[tuple[Shape, int], ...] = ()
        """Revised each time the count has grown by a sixteenth, so that scores can be cached."""
        self.until_revision = 0

    def add(self, shape: Shape, tasks: int) -> None:
        self.seen[shape] = self.seen.get(shape, 0) + tasks
        self.until_revision -= tasks
        if self.until_revision > 0:
            return
        common = sorted(self.seen.items(), key=lambda entry: -entry[1] * entry[0].devices)[
            :_SHAPES_KEPT
        ]
        total = sum(count for _, count in common)
        self.typical = tuple(common[:_TYPICAL_SHAPES])
        self.until_revision = total // 16
        fade = 2 if total > _TASKS_REMEMBERED else 1
        self.seen = {shape: count // fade for shape, count in common if count >= fade}
