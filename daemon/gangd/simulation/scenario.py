"""What a simulation is given, and the reader of scenario files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gangd.manifests.conform import convert, respell
from gangd.manifests.documents import located, read_documents
from gangd.manifests.event_files import EventReader, refuse_cycles
from gangd.manifests.fields import Fields
from gangd_schemas.errors import GangdError
from gangd_schemas.events import Event, ExitCode, JobSubmitted
from gangd_schemas.names import ADMIN
from gangd_schemas.quantities import Duration, parse_duration_ms
from gangd_schemas.records import Observation

EVERY_TASK = "*"
_EXTRA_FIELDS = ("at", "runs_for", "exit_code")


class Run(NamedTuple):
    duration_ms: int
    exit_code: int = 0


Runs = Mapping[str, Sequence[Run]]
"""By task name or EVERY_TASK: how each run goes if nothing stops it. The last one repeats."""


class Arrival(NamedTuple):
    at_ms: int
    record: Event | Observation
    runs: Runs = {}
    sender: str = ADMIN
    place: str = ""


@dataclass
class Scenario:
    arrivals: list[Arrival]
    until_ms: int | None = None
    config: Any = None
    notes: list[str] = field(default_factory=list)


def _milliseconds(value: Any, name: str) -> int:
    with located(name):
        try:
            return parse_duration_ms(convert(value, Duration))
        except ValueError as error:
            raise GangdError(str(error)) from None


def read_scenario(path: Path, notify: Callable[[str], None]) -> Scenario:
    with located(path):
        documents = read_documents(path)
        if not documents:
            raise GangdError("is empty; a scenario has `events`")
        head = documents[0]
        is_bare = not isinstance(head, dict) or {"type", "kind"} & {key.lower() for key in head}
        if is_bare:
            head = {"events": [e for d in documents for e in (d if isinstance(d, list) else [d])]}
        elif len(documents) > 1:
            raise GangdError(f"holds {len(documents)} documents, and a scenario is one")
        fields = Fields(head)
        until, config = fields.get("until"), fields.get("config")
        items = fields.get("events", list[Any])
        fields.skip("about", "expect")
        fields.refuse_unread()
        if items is None:
            raise GangdError("events: is missing")
        until_ms = None if until is None else _milliseconds(until, "until")
    reader = EventReader(items, notify)
    arrivals = [
        arrival
        for number, item in enumerate(items)
        if item is not None
        for arrival in _arrivals(reader, item, f"{path}: events[{number}]")
    ]
    with located(path):
        refuse_cycles(a.record for a in arrivals if isinstance(a.record, JobSubmitted))
    return Scenario(sorted(arrivals, key=lambda arrival: arrival.at_ms), until_ms, config)


def _arrivals(reader: EventReader, item: Any, place: str) -> list[Arrival]:
    extras: dict[str, Any] = {}
    if isinstance(item, dict):
        item = dict(item)
        wanted = _EXTRA_FIELDS[:1] if item.get("type") == "task.finished" else _EXTRA_FIELDS
        for key in [key for key in item if key not in ("type", "name", "tasks", "resources")]:
            if (name := key if key in wanted else respell(key, wanted)) in wanted:
                extras[name] = item.pop(key)
    events = reader.events_of(item, place)
    if not extras:
        return [Arrival(0, event, place=place) for event in events]
    with located(place):
        at_ms, runs = _milliseconds(extras.pop("at", None) or 0, "at"), _runs(extras)
        if extras and not any(isinstance(event, JobSubmitted) for event in events):
            raise GangdError(f"{next(iter(extras))}: only a job has this")
    return [Arrival(at_ms, event, runs, place=place) for event in events]


def _runs(extras: dict[str, Any]) -> Runs:
    """Each field is one value, a list with one for each run, or a mapping of either by task."""

    def by_task(value: Any) -> dict[str, list[Any]]:
        tasks = value if isinstance(value, dict) else {EVERY_TASK: value}
        return {
            t: v if isinstance(v, list) else [v] for t, v in tasks.items() if v not in (None, [])
        }

    durations, codes = by_task(extras.get("runs_for")), by_task(extras.get("exit_code"))
    runs = {}
    for task in durations | codes:
        spans = durations.get(task) or durations.get(EVERY_TASK) or []
        ends = codes.get(task) or codes.get(EVERY_TASK) or [0]
        with located("exit_code"):
            ends = convert(ends, list[ExitCode])
        runs[task] = [
            Run(
                _milliseconds(spans[min(i, len(spans) - 1)], "runs_for"),
                ends[min(i, len(ends) - 1)],
            )
            for i in range(max(len(spans), len(ends)) if spans else 0)
        ]
    return runs
