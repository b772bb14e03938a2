"""Public traces as scenarios: Standard Workload Format logs, and Alibaba's openb pair."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gangd.manifests.conform import plain
from gangd.manifests.documents import located, read_text
from gangd.simulation.scenario import EVERY_TASK, Arrival, Run, Scenario
from gangd_schemas import limits
from gangd_schemas.checks import check_event
from gangd_schemas.errors import GangdError, quoted
from gangd_schemas.events import Event, JobSubmitted, NodeJoined, Role
from gangd_schemas.names import ADMIN
from gangd_schemas.quantities import UNIT, to_quantity

_SWF_FIELDS = 18
_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
GPU_MODEL_LABEL = "model"


def trace_kind(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return {".swf": "swf", ".csv": "openb", ".tsv": "openb"}.get(suffix)


def _number(text: str, what: str) -> float:
    # A point before exactly three digits may be a thousands separator.
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise GangdError(f"{what}: {quoted(text)} is ambiguous; write it without separators")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) <= limits.DURATION_S:
        raise GangdError(f"{what}: {quoted(text)} is not a plain number of a plausible size")
    return value


def _checked(event: Event) -> Event:
    check_event(event)
    return event


def read_swf(path: Path) -> Scenario:
    """One pool of processors, and one task a job. Jobs that cannot be replayed are dropped."""
    header: dict[str, float] = {}
    rows = []
    with located(path):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            fields = line.partition(";")[0].split()
            if size := re.match(
                r"\s*;\s*(MaxProcs|MaxNodes)\s*:\s*(\d{1,7})\b", line, re.IGNORECASE
            ):
                header.setdefault(size[1].lower(), int(size[2]))
            elif fields and len(fields) != _SWF_FIELDS:
                raise GangdError(f"line {number}: has {len(fields)} fields, not {_SWF_FIELDS}")
            elif fields:
                used = (0, 1, 3, 4, 7, 8, 11)
                rows.append([_number(fields[i], f"line {number}: field {i + 1}") for i in used])
        pool = int(header.get("maxprocs") or header.get("maxnodes") or 0)
        if not pool:
            raise GangdError("the header gives no size; add a line such as '; MaxProcs: 128'")
        node = NodeJoined("pool", {"cpu": pool}, max_tasks=min(pool, limits.LIVE_TASKS))
        arrivals = sorted(_swf_jobs(rows, pool, str(path)), key=lambda arrival: arrival.at_ms)
        if not arrivals:
            raise GangdError("holds no job with a size, a runtime and a time limit")
    note = f"{len(arrivals)} jobs on {pool} processors; {len(rows) - len(arrivals)} dropped"
    return Scenario([Arrival(0, node), *arrivals], notes=[note])


def _swf_jobs(rows: list[list[float]], pool: int, place: str) -> Iterator[Arrival]:
    names: set[str] = set()
    for number, submitted, runtime, allocated, requested, limit, user in rows:
        size = int(requested if requested > 0 else allocated)
        if min(size, runtime, limit) <= 0 or size > pool or submitted < 0:
            continue
        name = f"j{number:.0f}"
        name += f".{len(names)}" * (name in names)
        names.add(name)
        job = JobSubmitted(name, (Role(requests={"cpu": size}),), time_limit=limit)
        runs = {EVERY_TASK: [Run(math.ceil(min(runtime, limit) * 1000))]}
        sender = f"user{user:.0f}" if user >= 0 else ADMIN
        yield Arrival(round(submitted * 1000), job, runs, sender, place)


class _Row:
    def __init__(self, place: str, cells: dict[str, str]) -> None:
        self.place = place
        self._cells = cells

    def text(self, column: str) -> str:
        return self._cells.get(plain(column), "").strip()

    def number(self, column: str) -> int:
        value = _number(self.text(column), column)
        if value < 0 or not value.is_integer():
            raise GangdError(f"{column}: {quoted(self.text(column))} is not a whole number")
        return int(value)

    def requests(self, gpu_thousandths: int) -> dict[str, int | float | str]:
        return {
            "cpu": to_quantity(self.number("cpu_milli")),
            "memory": f"{self.number('memory_mib')}Mi",
            **({"gpu": to_quantity(gpu_thousandths)} if gpu_thousandths else {}),
        }


def _read_table(path: Path) -> tuple[Sequence[str], list[_Row]]:
    """Which of the two lists it is, and its rows. Lines above the header are skipped."""
    lines = read_text(path).splitlines()
    start = next((i for i, line in enumerate(lines) if "cpumilli" in plain(line)), None)
    if start is None:
        raise GangdError("no header with cpu_milli; is this a node or pod list of the openb trace?")
    reader = csv.reader(
        lines[start:], delimiter=max(",;\t", key=lines[start].count), skipinitialspace=True
    )
    try:
        header = [plain(cell) for cell in next(reader)]
        kind = _NODE_COLUMNS if "sn" in header else _POD_COLUMNS
        if missing := [column for column in kind if plain(column) not in header]:
            raise GangdError(f"line {start + 1}: the header lacks {', '.join(missing)}")
        rows = []
        for cells in reader:
            place = f"{path}: line {start + reader.line_num}"
            if "".join(cells[len(header) :]).strip():
                raise GangdError(f"line {start + reader.line_num}: has more cells than the header")
            if "".join(cells).strip() and [plain(cell) for cell in cells] != header:
                rows.append(_Row(place, dict(zip(header, cells, strict=False))))
    except csv.Error as error:
        raise GangdError(f"line {start + reader.line_num}: {error}") from None
    return kind, rows


def read_openb(paths: Sequence[Path], *, at_once: bool = False) -> Scenario:
    """With `at_once`, every pod comes at time 0 and never ends."""
    tables = {}
    for path in paths:
        with located(path):
            kind, rows = _read_table(path)
            tables[kind] = rows
    if len(paths) != 2 or len(tables) != 2:
        raise GangdError("the openb trace is two files, a node list and a pod list; give both")
    nodes, pods = [], []
    for row in tables[_NODE_COLUMNS]:
        with located(row.place):
            labels = {GPU_MODEL_LABEL: row.text("model")} if row.text("model") else {}
            node = NodeJoined(row.text("sn"), row.requests(row.number("gpu") * UNIT), labels)
            nodes.append(Arrival(0, _checked(node), place=row.place))
    for row in tables[_POD_COLUMNS]:
        with located(row.place):
            pods.append(_pod(row, at_once))
    pods.sort(key=lambda arrival: arrival.at_ms)
    return Scenario(nodes + pods, notes=[f"{len(pods)} pods on {len(nodes)} nodes"])


def _pod(row: _Row, at_once: bool) -> Arrival:
    models = tuple(dict.fromkeys(filter(None, map(str.strip, row.text("gpu_spec").split("|")))))
    role = Role(
        requests=row.requests(row.number("num_gpu") * row.number("gpu_milli")),
        node_selector={GPU_MODEL_LABEL: models} if models else {},
    )
    job = _checked(JobSubmitted(row.text("name"), (role,)))
    if at_once or not row.text("creation_time"):
        return Arrival(0, job, place=row.place)
    runs = {}
    if row.text("deletion_time"):
        start = row.number("scheduled_time" if row.text("scheduled_time") else "creation_time")
        runs[EVERY_TASK] = [Run(max(0, row.number("deletion_time") - start) * 1000)]
    return Arrival(row.number("creation_time") * 1000, job, runs, place=row.place)
