"""A scheduler config, ours or Volcano's, bare or in its ConfigMap."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import json

from gangd.manifests.conform import respell
from gangd.manifests.documents import located, parse_documents, read_documents
from gangd.manifests.fields import Fields
from gangd.scheduling.policy import DEFAULT_CONFIG, Policy, installed
from gangd_schemas.config import Config, PluginConfig
from gangd_schemas.errors import GangdError, quoted, suggestion

Notify = Callable[[str], None]

_OTHER_NAMES = {"gangpreempt": "preempt", "gangreclaim": "reclaim"}
_IDLE_ACTIONS = ("shuffle", "elect", "reserve")
_IDLE_PLUGINS = (
    *("overcommit", "resourcequota", "pdb", "numa-aware", "deviceshare", "rescheduling"),
    *("usage", "extender", "nodegroup", "tdm", "task-topology"),
)
_SWITCHES = {
    "enableJobOrder": ("job_key", "urgency_key"),
    "enableQueueOrder": ("queue_key",),
    "enableTaskOrder": ("task_key",),
    "enableJobEnqueued": ("admit",),
    "enablePredicate": ("filter", "filter_beside"),
    "enableNodeOrder": ("score", "pick_gpu"),
    "enablePreemptable": ("preempt",),
    "enableReclaimable": ("reclaim",),
    "enablePreemptive": ("deserved",),
    "enabledOverused": ("headroom", "admit"),
    "enabledAllocatable": ("headroom", "admit"),
    "enableReservedNodes": ("hold",),
    "enableTargetJob": ("hold",),
    "enabledHyperNodeOrder": ("topology_levels",),
    "enabledHyperNodeGradient": ("topology_levels",),
}
# Each of these is fixed here, at the value given.
_FIXED_SWITCHES = {
    **dict.fromkeys(("enableJobReady", "enableJobPipelined", "enableJobStarving"), True),
    **dict.fromkeys(("enableBestNode", "enabledVictim", "enableHierarchy"), True),
    **dict.fromkeys(("enabledSubJobReady", "enabledSubJobPipelined", "enabledSubJobOrder"), True),
    "enabledClusterOrder": False,
}
_ACTION_ARGUMENTS = (
    *("predicateErrorCacheEnable", "enableTopologyAwarePreemption", "maxDomains"),
    *("topologyAwarePreemptWorkerNum", "minCandidateNodesPercentage", "allowWholeBundle"),
    *("minCandidateNodesAbsolute", "maxCandidateNodesAbsolute", "overcommit-factor"),
)


def read_policy(path: Path | None, notify: Notify) -> Policy:
    if path is None:
        return Policy(DEFAULT_CONFIG)
    with located(path):
        return policy_from(_find_conf(read_documents(path)), lambda text: notify(f"{path}: {text}"))


def _find_conf(documents: list[Any]) -> Any:
    confs = []
    for document in documents:
        fields = Fields(document)
        kind = fields.get("kind", str)
        if kind is None:
            confs.append(document)
        elif kind.lower() == "configmap":
            files = fields.get("data", dict[str, str], {})
            for name in [name for name in files if name.endswith(".conf")] or files:
                with located(f"data.{name}"):
                    confs += parse_documents(files[name])
    if len(confs) > 1 or (documents and not confs):
        raise GangdError(f"holds {len(confs)} scheduler configs, and should hold one")
    return confs[0] if confs else None


def policy_from(document: Any, notify: Notify) -> Policy:
    fields = Fields(document)
    idle: list[str] = []
    actions = _actions(fields.get("actions", str | list[str]), idle)
    plugins = DEFAULT_CONFIG.plugins
    if (tiers := fields.get("tiers", list[Any])) is not None:
        entries = [_tier(tier, f"tiers[{index}]", idle) for index, tier in enumerate(tiers)]
        plugins = tuple(plugin for tier in entries for plugin in tier)
    for entry in fields.parts("configurations"):
        _actions(entry.require("name", str), [])
        arguments = entry.part("arguments")
        idle += [name for name in _ACTION_ARGUMENTS if arguments.get(name) is not None]
    if fields.get("metrics"):
        idle.append("metrics")
    fields.refuse_unread()
    _refuse_repeats("plugin", [plugin.name for plugin in plugins])
    policy = Policy(Config(actions, plugins))
    if idle := idle + policy.notices:
        notify(f"accepted, but with no effect here: {', '.join(dict.fromkeys(idle))}")
    if "allocate" not in actions:
        notify("without allocate, the built-in actions start no task that asks for resources")
    return policy


def _actions(given: str | list[str] | None, idle: list[str]) -> tuple[str, ...]:
    if given is None:
        return DEFAULT_CONFIG.actions
    words = [w.strip() for w in (given if isinstance(given, str) else ",".join(given)).split(",")]
    known = [*installed("action"), *_OTHER_NAMES, *_IDLE_ACTIONS]
    names = [respell(word, known) for word in words if word]
    for name in names:
        if name not in known:
            advice = suggestion(name, known) or f"; there are {', '.join(installed('action'))}"
            raise GangdError(f"actions: unknown action {quoted(name)}{advice}")
    _refuse_repeats("action", names)
    idle += [name for name in names if name in _IDLE_ACTIONS]
    if not names:
        raise GangdError("actions: is empty; leave it out to get the default")
    return tuple(dict.fromkeys(_OTHER_NAMES.get(n, n) for n in names if n not in _IDLE_ACTIONS))


def _tier(tier: Any, path: str, idle: list[str]) -> list[PluginConfig]:
    fields = Fields(tier, path)
    plugins = []
    for entry in fields.parts("plugins"):
        name = respell(entry.require("name", str), [*installed("plugin"), *_IDLE_PLUGINS])
        arguments = entry.get("arguments", dict[str, Any], {})
        disabled = {
            hook: None
            for switch, hooks in _SWITCHES.items()
            for hook in (hooks if _switch(entry, switch) is False else ())
        }
        for switch, fixed in _FIXED_SWITCHES.items():
            if _switch(entry, switch) not in (None, fixed):
                idle.append(f"{name}: {switch}")
        if name in _IDLE_PLUGINS and name not in installed("plugin"):
            idle.append(name)
        else:
            # As the log will give it back, so that an unchanged config is seen to be unchanged.
            plugins.append(PluginConfig(name, json.decode(json.encode(arguments)), tuple(disabled)))
    fields.refuse_unread()
    return plugins


def _switch(entry: Fields, name: str) -> bool | None:
    """Volcano spells some with `enable` and some with `enabled`; either does for all."""
    stem = name.removeprefix("enabled").removeprefix("enable")
    values = [entry.get(prefix + stem, bool) for prefix in ("enable", "enabled")]
    return next((value for value in values if value is not None), None)


def _refuse_repeats(kind: str, names: list[str]) -> None:
    for position, name in enumerate(names):
        if name in names[:position]:
            raise GangdError(f"the {kind} {name} is listed twice")
