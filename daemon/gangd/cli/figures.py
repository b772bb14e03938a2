"""Tables that compare histories."""

from collections.abc import Mapping

from gangd.cli.render import table
from gangd.history.stats import figures_of, queues_of
from gangd.history.timeline import Timeline


def comparison(timelines: Mapping[str, Timeline]) -> str:
    """One history has a column a queue. Several have a column each, and a table a queue."""
    queues = queues_of(timelines.values())
    shown: list[str | None] = [None, *queues] if len(queues) > 1 else [None]
    if len(timelines) == 1:
        (timeline,) = timelines.values()
        return _table("", {queue or "all": figures_of(timeline, queue) for queue in shown})
    return "\n\n".join(
        _table(
            f"queue {queue}" if queue else "all queues",
            {name: figures_of(timeline, queue) for name, timeline in timelines.items()},
        )
        for queue in shown
    )


def _table(corner: str, columns: Mapping[str, Mapping[str, str]]) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [(name, *(column.get(name, "") for column in columns.values())) for name in names]
    return table((corner, *columns), rows)
