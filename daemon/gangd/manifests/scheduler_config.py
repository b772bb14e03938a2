"""A scheduler config, ours or Volcano's, bare or in its ConfigMap."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gangd.manifests.conform import respell
from gangd.manifests.documents import located, members, parse_documents, read_documents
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
    **dict.fromkeys(("enabledClusterOrder", "enableNamespaceOrder"), False),
}
# Families of Volcano's arguments. Plugins name the single ones themselves.
_IDLE_ARGUMENTS = {
    "predicates": ("predicate.resources*", "volumebinding.*", "dynamicresources.*"),
    "network-topology-aware": ("hypernode.binpack.resources.*",),
    "resource-strategy-fit": ("sra.*", "proportional.*"),
    "capacity": ("capacity.*Enable", "ancestorReclaimLevel"),
    "fairshare": ("fairshare.*",),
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
        documents = read_documents(path)
        if not documents:
            notify(f"{path}: is empty, so the default config applies")
        return policy_from(_find_conf(documents), lambda text: notify(f"{path}: {text}"))


def document_of(config: Config) -> dict[str, Any]:
    """A config as a user would write it."""
    plugins = [
        {"name": plugin.name}
        | ({"arguments": plugin.arguments} if plugin.arguments else {})
        | {name: False for name, hooks in _SWITCHES.items() if set(hooks) <= set(plugin.disabled)}
        for plugin in config.plugins
    ]
    return {"actions": list(config.actions), "tiers": [{"plugins": plugins}]}


def _find_conf(documents: list[Any]) -> Any:
    """An installer's manifest holds other ConfigMaps too, so files are told apart by name."""
    confs, files = [], []
    for document in (member for outer in documents for member in members(outer)):
        fields = Fields(document)
        kind = fields.get("kind", str)
        if kind is None:
            confs.append(document)
        elif kind.lower() == "configmap":
            files += fields.get("data", dict[str, str], {}).items()
    for pattern in ("*scheduler*.conf", "*.conf"):
        files = [file for file in files if fnmatchcase(file[0], pattern)] or files
    for name, text in files:
        with located(f"data.{name}"):
            confs += parse_documents(text)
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
        action = entry.require("name", str)
        with located(entry.path):
            _known("action", action, (*_OTHER_NAMES, *_IDLE_ACTIONS))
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


def _known(kind: str, word: str, volcanos: tuple[str, ...]) -> str:
    known = [*installed(kind), *volcanos]
    name: str = word if word in known else respell(word, known)
    if name not in known:
        advice = suggestion(word, known) or f"; there are {', '.join(sorted(installed(kind)))}"
        raise GangdError(f"unknown {kind} {quoted(word)}{advice}")
    return name


def _actions(given: str | list[str] | None, idle: list[str]) -> tuple[str, ...]:
    if given is None:
        return DEFAULT_CONFIG.actions
    words = [w.strip() for w in (given if isinstance(given, str) else ",".join(given)).split(",")]
    with located("actions"):
        names = [_known("action", word, (*_OTHER_NAMES, *_IDLE_ACTIONS)) for word in words if word]
    _refuse_repeats("action", names)
    idle += [name for name in names if name in _IDLE_ACTIONS]
    if not names:
        raise GangdError("actions: is empty; leave it out to get the default")
    return tuple(dict.fromkeys(_OTHER_NAMES.get(n, n) for n in names if n not in _IDLE_ACTIONS))


def _tier(tier: Any, path: str, idle: list[str]) -> list[PluginConfig]:
    fields = Fields(tier, path)
    plugins = []
    for entry in fields.parts("plugins"):
        word = entry.require("name", str)
        with located(entry.path):
            name = _known("plugin", word, _IDLE_PLUGINS)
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
            plugins.append(PluginConfig(name, _in_effect(name, arguments, idle), tuple(disabled)))
    fields.refuse_unread()
    return plugins


def _in_effect(plugin: str, arguments: dict[str, Any], idle: list[str]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in arguments.items():
        if (plugin, name) == ("fairshare", "fairshare.halfLifeMinutes"):
            kept.setdefault("half_life", f"{value}m")
        elif any(fnmatchcase(name, pattern) for pattern in _IDLE_ARGUMENTS.get(plugin, ())):
            idle.append(f"{plugin}: {name}")
        else:
            kept[name] = value
    return kept


def _switch(entry: Fields, name: str) -> bool | None:
    """Volcano spells some with `enable` and some with `enabled`; either does for all."""
    stem = name.removeprefix("enabled").removeprefix("enable")
    values = [entry.get(prefix + stem, bool) for prefix in ("enable", "enabled")]
    return next((value for value in values if value is not None), None)


def _refuse_repeats(kind: str, names: list[str]) -> None:
    for position, name in enumerate(names):
        if name in names[:position]:
            raise GangdError(f"the {kind} {name} is listed twice")
