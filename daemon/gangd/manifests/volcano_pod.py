"""A Kubernetes pod template, as the fields of a role."""

from typing import Any

from gangd.cluster.shape import add
from gangd.manifests.fields import Fields
from gangd_schemas.errors import GangdError
from gangd_schemas.names import resource_name
from gangd_schemas.quantities import Amounts, Quantity, parse_quantity, to_quantities

_HOSTNAME_LABEL = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Notices:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._ignored: list[str] = []

    def add(self, line: str) -> None:
        self._lines.append(line)

    def ignored(self, what: str) -> None:
        self._ignored.append(what)

    def lines(self) -> list[str]:
        return [*self._lines, *(f"not honoured: {what}" for what in self._ignored)]


def resources_of(owner: Fields, name: str) -> dict[str, Quantity]:
    given: dict[str, Quantity] = owner.get(name, dict[str, Quantity], {})
    for resource, quantity in given.items():
        try:
            parse_quantity(quantity)
        except ValueError as error:
            raise GangdError(f"{owner.path_of(name)}.{resource}: {error}") from None
    return {resource_name(resource): quantity for resource, quantity in given.items()}


def role_fields(
    template: Fields, own_labels: dict[str, str], marks: dict[str, str], notices: Notices
) -> dict[str, Any]:
    metadata, pod = template.part("metadata"), template.part("spec")
    labels = metadata.get("labels", dict[str, str], {})
    marks |= labels | metadata.get("annotations", dict[str, str], {})
    metadata.skip("name", "creationTimestamp")
    pod.skip("schedulerName", "hostNetwork")
    containers = pod.parts("containers")
    if not containers:
        raise GangdError(f"{pod.path_of('containers')}: is missing")
    for extra in containers[1:]:
        notices.add(f"{extra.path} is counted in the requests, but only the first container runs")
        extra.skip("name", "image", "command", "args", "env", "imagePullPolicy", "workingDir")
    affinity = pod.part("affinity")
    placement = {
        "node_affinity": _node_affinity(affinity.part("nodeAffinity")),
        "affinity": _neighbours(affinity.part("podAffinity"), notices),
        "anti_affinity": _neighbours(affinity.part("podAntiAffinity"), notices),
    }
    if labels or placement["affinity"] or placement["anti_affinity"]:
        labels |= own_labels
    selector = pod.get("nodeSelector", dict[str, str], {})
    if node := pod.get("nodeName", str):
        selector[_HOSTNAME_LABEL] = node
    restarts = pod.get("restartPolicy", str, "Always").lower() != "never"
    return {
        "requests": _requests(containers),
        "node_selector": selector,
        "tolerations": [_toleration(entry) for entry in pod.parts("tolerations")],
        "gates": [
            gate.require("name", str).replace("/", ".") for gate in pod.parts("schedulingGates")
        ],
        "labels": labels,
        "on_failure": "RestartPod" if restarts else "Continue",
        **placement,
        **_process(containers[0]),
    }


def _requests(containers: list[Fields]) -> dict[str, Quantity]:
    """A container's limits stand in for absent requests, and containers add up."""
    each = []
    for container in containers:
        resources = container.part("resources")
        each.append(resources_of(resources, "limits") | resources_of(resources, "requests"))
    if len(each) == 1:
        return each[0]
    total: Amounts = {}
    for requests in each:
        add(total, [(name, parse_quantity(quantity)) for name, quantity in requests.items()])
    return to_quantities(total)


def _process(container: Fields) -> dict[str, Any]:
    container.skip("name")
    if container.get("imagePullPolicy", str, "IfNotPresent") != "IfNotPresent":
        container.unget("imagePullPolicy")
    env = {}
    for variable in container.parts("env"):
        name, value = variable.require("name", str), variable.get("value", str)
        if variable.get("valueFrom"):
            variable.unget("valueFrom")
        else:
            env[name] = value or ""
    return {
        "image": container.get("image", str),
        "command": container.get("command", list[str]),
        "args": container.get("args", list[str]),
        "cwd": container.get("workingDir", str),
        "env": env,
    }


def _toleration(entry: Fields) -> dict[str, Any]:
    value = entry.get("value", str, "")
    any_value = entry.get("operator", str, "Equal").lower() == "exists"
    return {
        "key": entry.get("key", str) or "*",
        "value": None if any_value else value,
        "effect": entry.get("effect", str) or None,
    }


def _node_affinity(affinity: Fields) -> list[Any]:
    terms = affinity.part(_REQUIRED).parts("nodeSelectorTerms")
    return [tests for term in terms if (tests := term.get("matchExpressions", list[Any]))]


def _neighbours(affinity: Fields, notices: Notices) -> list[dict[str, Any]]:
    found = []
    for term in affinity.parts(_REQUIRED):
        selector, key = term.part("labelSelector"), term.get("topologyKey", str)
        labels = selector.get("matchLabels", dict[str, str], {})
        for test in selector.parts("matchExpressions"):
            label, values = test.require("key", str), test.get("values", list[str], [])
            if test.get("operator", str) == "In" and len(values) == 1:
                labels[label] = values[0]
            else:
                notices.ignored(f"{test.path} (only In with one value is)")
        if labels:
            found.append({"labels": labels, "within": None if key == _HOSTNAME_LABEL else key})
    return found
