"""Files for the readers, and what the readers make of them."""

from pathlib import Path

import pytest
import yaml

from gangd.manifests.event_files import read_events
from gangd_schemas.errors import GangdError

SAMPLES = Path(__file__).parent / "samples"


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def write(folder, content, name="file.yaml"):
    """Bytes and text go as they are, a tuple as several documents, and the rest as one."""
    if not isinstance(content, str | bytes):
        documents = content if isinstance(content, tuple) else [content]
        content = yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False)
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def events_in(*paths, notify=pytest.fail):
    return [event for _, event in read_events(paths, notify)]


def refusal(read, *arguments, **options):
    with pytest.raises(GangdError) as caught:
        read(*arguments, **options)
    return str(caught.value)


def task(name="worker", replicas=1, *, pod=None, container=None, metadata=None, **fields):
    spec = {"containers": [{"name": "c", "image": "app", **(container or {})}], **(pod or {})}
    template = {"metadata": metadata, "spec": spec}
    return {"name": name, "replicas": replicas, "template": template, **fields}


def manifest(kind, name, metadata=None, **spec):
    group = "batch" if kind == "Job" else "scheduling"
    return {
        "apiVersion": f"{group}.volcano.sh/v1",
        "kind": kind,
        "metadata": {"name": name, **(metadata or {})},
        "spec": spec,
    }


def job(*tasks, name="j", **spec):
    return manifest("Job", name, tasks=list(tasks) or [task()], **spec)
