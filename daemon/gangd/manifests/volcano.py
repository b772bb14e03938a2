"""Volcano's Job, Queue and PodGroup manifests, as gangd's events."""

from typing import Any

from gangd.manifests.conform import respell
from gangd.manifests.documents import located
from gangd.manifests.fields import Fields
from gangd.manifests.volcano_job import job_fields
from gangd.manifests.volcano_pod import Notices, resources_of
from gangd_schemas.errors import GangdError, quoted, suggestion
from gangd_schemas.events import Count

_KINDS = ("Job", "Queue", "PodGroup", "PriorityClass")
_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2 * 10**9,
    "system-node-critical": 2 * 10**9 + 1000,
}
_ROOT = "root"
_TIER_LABELS = {1: "rack", 2: "site"}
_BOOKKEEPING = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


class Volcano:
    """Manifests that are read together can refer to each other's priority classes and queues."""

    def __init__(self, manifests: list[Any]) -> None:
        self._priorities = dict(_BUILT_IN_PRIORITIES)
        self._queues: set[str] = set()
        for manifest in manifests:
            fields = Fields(manifest)
            kind = respell(fields.get("kind"), _KINDS)
            name = fields.part("metadata").get("name", str)
            if kind == "PriorityClass":
                self._priorities[name] = fields.require("value", int)
            elif kind == "Queue":
                self._queues.add(name)

    def translate(self, manifest: Any) -> tuple[list[dict[str, Any]], list[str]]:
        """The events, and notices of what could not be honoured."""
        fields, notices = Fields(manifest), Notices()
        kind = respell(fields.require("kind", str), _KINDS)
        version = fields.get("apiVersion", str, "volcano.sh")
        if kind == "PriorityClass":
            return [], []
        if kind not in _KINDS or "volcano.sh" not in version.lower():
            what = f"{quoted(kind)} of {quoted(version)}"
            advice = "" if kind in _KINDS else suggestion(kind, _KINDS)
            raise GangdError(f"kind: {what} is not Volcano's Job, Queue or PodGroup{advice}")
        metadata, spec = fields.part("metadata"), fields.part("spec")
        name = metadata.require("name", str)
        if metadata.get("namespace", str, "default") != "default":
            notices.ignored(metadata.path_of("namespace"))
        metadata.skip(*_BOOKKEEPING)
        marks = metadata.get("labels", dict[str, str], {})
        marks |= metadata.get("annotations", dict[str, str], {})
        state = fields.part("status").get("state")
        with located(f"{kind} {name[:80]}"):
            if kind == "Queue":
                events = self._queue(name, spec, marks, is_open=state not in ("Closed", "Closing"))
            else:
                job = job_fields(name, spec, marks, notices) if kind == "Job" else _pod_group(spec)
                events = [job | self._job(name, spec, marks, notices)]
        for path, advice in fields.unread():
            if not path.startswith("status."):
                notices.ignored(path + (f" ({advice.removeprefix('; ')})" if advice else ""))
        return events, [f"{kind} {name}: {line}" for line in notices.lines()]

    def _job(
        self, name: str, spec: Fields, marks: dict[str, str], notices: Notices
    ) -> dict[str, Any]:
        job = {"type": "job.submitted", "name": name, "queue": spec.get("queue", str) or "default"}
        spec.skip("schedulerName")
        if priority_class := spec.get("priorityClassName", str):
            job["priority"] = self._priorities.get(priority_class, 0)
            if priority_class in _BUILT_IN_PRIORITIES:
                job["preemptible"] = False
            elif priority_class not in self._priorities:
                notices.add(
                    f"priorityClassName {quoted(priority_class)} is unknown, so the priority is 0; "
                    "submit its PriorityClass manifest in the same command"
                )
        topology = spec.part("networkTopology")
        tier, within = topology.get("highestTierAllowed", int), topology.get("highestTierName", str)
        required = topology.get("mode", str, "hard").lower() == "hard"
        if within := within or _TIER_LABELS.get(tier):
            job["topology"] = {"within": within, "required": required}
            notices.add(f"networkTopology is taken to mean one value of the node label {within!r}")
        elif tier:
            notices.ignored(topology.path_of("highestTierAllowed"))
        return job | _marked(marks)

    def _queue(
        self, name: str, spec: Fields, marks: dict[str, str], *, is_open: bool
    ) -> list[dict[str, Any]]:
        weight = spec.get("weight", int, 1)
        if not 1 <= weight <= 65535:
            raise GangdError(f"spec.weight: {weight} is not between 1 and 65535")
        parent = spec.get("parent", str)
        queue = {
            "type": "queue.configured",
            "name": name,
            "weight": weight,
            "priority": spec.get("priority", int),
            "capability": resources_of(spec, "capability"),
            "deserved": resources_of(spec, "deserved"),
            "guarantee": resources_of(spec.part("guarantee"), "resource"),
            "reclaimable": spec.get("reclaimable", bool),
            "open": is_open,
            "parent": None if parent == _ROOT and _ROOT not in self._queues else parent or None,
        }
        path = [level for level in marks.get("volcano.sh/hierarchy", "").split("/") if level]
        weights = marks.get("volcano.sh/hierarchy-weights", "/".join("1" * len(path))).split("/")
        if len(path) < 2:
            return [queue]
        if len(weights) != len(path):
            raise GangdError(
                f"hierarchy-weights has {len(weights)} levels, and the path {len(path)}"
            )
        events, above = [], None
        for depth in range(2, len(path)):
            level = "-".join(path[:depth])
            if level not in self._queues:
                self._queues.add(level)
                settings = {"name": level, "weight": weights[depth - 1], "parent": above}
                events.append({"type": "queue.configured", **settings})
            above = level
        if "volcano.sh/hierarchy-weights" in marks:
            queue["weight"] = weights[-1]
        return [*events, queue | {"parent": queue["parent"] or above}]


def _marked(marks: dict[str, str]) -> dict[str, Any]:
    fields = {
        "volcano.sh/preemptable": "preemptible",
        "volcano.sh/cooldown-time": "cooldown",
        "sla-waiting-time": "sla_waiting_time",
        "volcano.sh/sla-waiting-time": "sla_waiting_time",
    }
    return {field: marks[mark] for mark, field in fields.items() if mark in marks}


def _pod_group(spec: Fields) -> dict[str, Any]:
    minimums = spec.get("minTaskMember", dict[str, Count], {})
    tasks = [{"role": role, "replicas": 0, "min_available": n} for role, n in minimums.items()]
    return {"open": True, "min_available": spec.get("minMember", Count), "tasks": tasks}
