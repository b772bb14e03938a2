"""The spec of a Volcano Job: its tasks, minimums, policies and plugins."""

from typing import Any, get_args

from gangd.manifests.conform import respell
from gangd.manifests.fields import Fields
from gangd.manifests.volcano_pod import Notices, role_fields
from gangd_schemas.errors import GangdError, quoted, suggestion
from gangd_schemas.events import Count, PolicyAction, PolicyEvent

_EVENTS = (*get_args(PolicyEvent), "TaskFailed", "PodPending", "Unknown", "JobUpdated")
_ACTIONS = (*get_args(PolicyAction), "ResumeJob", "RestartPartition")
_DEFAULT_MAX_RETRY = 3


def job_fields(name: str, spec: Fields, marks: dict[str, str], notices: Notices) -> dict[str, Any]:
    """Adds what the pods' templates are marked with to `marks`."""
    tasks = spec.parts("tasks")
    roles = [_role(name, index, task, marks, notices) for index, task in enumerate(tasks)]
    names = [role["role"] for role in roles]
    for index, role in enumerate(names):
        if role in names[:index]:
            raise GangdError(f"spec.tasks[{index}].name: {quoted(role)} is repeated")
    minimum = _settle_minimums(spec.get("minAvailable", Count), roles, notices)
    plugins = spec.get("plugins", dict[str, list[str] | None], {})
    for plugin in plugins:
        if plugin not in ("env", "svc", "pytorch"):
            notices.ignored(f"the {plugin} plugin")
    if "pytorch" in plugins:
        _order_for_pytorch(roles, plugins["pytorch"] or [], notices)
    # Volcano fails a job when its count of restarts reaches maxRetry, so 3 allows two reruns.
    reruns = max((spec.get("maxRetry", Count) or _DEFAULT_MAX_RETRY) - 1, 0)
    return {
        "tasks": roles,
        "min_available": minimum,
        "min_success": spec.get("minSuccess", Count),
        "max_retries": reruns,
        "ttl": spec.get("ttlSecondsAfterFinished", int),
        "policies": _policies(spec, notices),
        "volcano_plugins": [p for p in ("env", "svc") if p in plugins],
    }


def _role(
    job: str, index: int, task: Fields, marks: dict[str, str], notices: Notices
) -> dict[str, Any]:
    name = task.get("name", str) or f"default{index}"
    depends_on = task.part("dependsOn")
    role = {
        "role": name,
        "replicas": task.get("replicas", Count, 1),
        "min_available": task.get("minAvailable", Count),
        "policies": _policies(task, notices),
        "depends_on": depends_on.get("name", list[str]),
        "depends_on_any": depends_on.get("iteration", str, "all").lower() == "any",
    }
    if (role["min_available"] or 0) > role["replicas"]:
        problem = f"{role['min_available']} is above the task's {role['replicas']} replicas"
        raise GangdError(f"{task.path_of('minAvailable')}: {problem}")
    own_labels = {"volcano.sh/job-name": job, "volcano.sh/task-spec": name}
    return role | role_fields(task.part("template"), own_labels, marks, notices)


def _settle_minimums(given: int | None, roles: list[dict[str, Any]], notices: Notices) -> int:
    """A task's minimum defaults to its replicas, and counts only if the job's covers them all."""
    total = sum(role["replicas"] for role in roles)
    own = [r["replicas"] if r["min_available"] is None else r["min_available"] for r in roles]
    minimum = given or sum(own)
    if minimum > total:
        raise GangdError(f"spec.minAvailable: {minimum} is above the job's {total} replicas")
    if minimum < sum(own):
        stated = sum(role["min_available"] or 0 for role in roles)
        if stated > minimum or any(role["depends_on"] and role["min_available"] for role in roles):
            notices.add(f"the tasks' minAvailable do not apply, as the job's is only {minimum}")
            for role in roles:
                role["min_available"] = None
    elif minimum < total:
        for role, least in zip(roles, own, strict=True):
            role["min_available"] = least
    return minimum


def _order_for_pytorch(roles: list[dict[str, Any]], arguments: list[str], notices: Notices) -> None:
    """Ranks follow the order of roles, so the master goes first."""
    names = {"--master": "master", "--worker": "worker"}
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag in names:
            names[flag] = value
        elif flag == "--port":
            notices.add(f"pytorch {argument}: MASTER_PORT is a free port on the node instead")
        else:
            notices.ignored(f"pytorch {flag}")
    order = list(names.values())
    roles.sort(key=lambda role: order.index(role["role"]) if role["role"] in order else 2)
    if others := [role["role"] for role in roles if role["role"] not in order]:
        notices.add(f"WORLD_SIZE counts every task, those of {', '.join(others)} too")


def _known(word: str, known: tuple[str, ...], path: str) -> str:
    name: str = respell(word, known)
    if name not in known:
        raise GangdError(f"{path}: unknown {quoted(word)}{suggestion(word, known)}")
    return name


def _policies(owner: Fields, notices: Notices) -> list[dict[str, Any]]:
    policies, seen = [], set()
    for policy in owner.parts("policies"):
        action = _known(policy.require("action", str), _ACTIONS, policy.path_of("action"))
        words = [*filter(None, [policy.get("event", str)]), *policy.get("events", list[str], [])]
        events = dict.fromkeys(_known(word, _EVENTS, policy.path_of("event")) for word in words)
        exit_code = policy.get("exitCode", int)
        if bool(events) == (exit_code is not None):
            raise GangdError(f"{policy.path}: a policy has either an event or an exitCode")
        if exit_code == 0:
            raise GangdError(f"{policy.path_of('exitCode')}: 0 is a success, not an error code")
        for trigger in events or [exit_code]:
            if trigger in seen:
                raise GangdError(f"{policy.path}: {trigger} is repeated among the policies")
            seen.add(trigger)
            if action not in get_args(PolicyAction):
                notices.ignored(f"{policy.path} ({action})")
            elif not events:
                policies.append({"action": action, "exit_code": trigger})
            elif trigger in get_args(PolicyEvent):
                policies.append({"action": action, "event": trigger})
            else:
                notices.ignored(f"{policy.path} ({trigger})")
    if "*" in seen and any(isinstance(trigger, str) for trigger in seen - {"*"}):
        raise GangdError(f"{owner.path_of('policies')}: * cannot stand beside another event")
    return policies
