import gzip
import io
import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from gangd.manifests import documents
from gangd.manifests.documents import parse_documents
from tests.manifests.files import SAMPLES, events_in, refusal, sample, write

CLEAN = sample("events.yaml")
ITEMS = yaml.safe_load(CLEAN)
LINES = "".join(json.dumps(item) + "\n" for item in ITEMS)

SAME_EVENTS = {
    "bom.yaml": "\ufeff" + CLEAN,
    "crlf.yaml": CLEAN.replace("\n", "\r\n"),
    "cr.yaml": CLEAN.replace("\n", "\r"),
    "indented.yaml": textwrap.indent(CLEAN, "    "),
    "documents.yaml": "# head\n---\n" + yaml.safe_dump_all(ITEMS) + "---\n",
    "flow.yaml": yaml.safe_dump(ITEMS, default_flow_style=True),
    "words.yaml": CLEAN.replace("false", "No").replace("NoSchedule", "noschedule"),
    "camel.yaml": CLEAN.replace("time_limit", "timeLimit").replace("type:", "Type:"),
    "quoted.yaml": re.sub(r"(replicas|weight|priority): (\d+)", r'\1: "\2"', CLEAN),
    "unquoted.yaml": CLEAN.replace('"10"', "10").replace("replicas: 4", "replicas: 4.0"),
    "blank.yaml": CLEAN.replace("  gates:", "  ttl:\n  gates:"),
    "array.json": json.dumps(ITEMS, indent="\t"),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.txt": LINES,
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
}


def test_the_sample_is_read_field_by_field():
    node, queue, job, ungate = events_in(SAMPLES / "events.yaml")
    assert node.resources == {"cpu": 16, "memory": "64Gi", "gpu": 2}
    assert (queue.weight, queue.reclaimable, ungate.gate) == (3, False, "dataset")
    assert (job.tasks[0].replicas, job.tasks[0].env) == (4, {"CITY": "Zürich"})


@pytest.mark.parametrize("name", SAME_EVENTS)
def test_another_way_of_saving_or_typing_gives_the_same_events(tmp_path, name):
    assert events_in(write(tmp_path, SAME_EVENTS[name], name)) == events_in(SAMPLES / "events.yaml")


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LINES.encode())))
    assert events_in(Path("-")) == events_in(SAMPLES / "events.yaml")


@pytest.mark.parametrize("word", ["no", "007", "1.10", "1:30", "2026-03-01", "0x1F", "1e3", "True"])
def test_text_stays_as_it_was_typed(tmp_path, word):
    text = f"type: job.submitted\nname: a\ntasks:\n- command:\n  - {word}\n  env:\n    ON: {word}"
    [role] = events_in(write(tmp_path, text))[0].tasks
    assert (role.command, role.env) == ((word,), {"ON": word})


REFUSED = {
    "holds no events": "# nothing\n",
    "save it as UTF-8": CLEAN.encode("utf-16"),
    "line 2: malformed YAML": "a: 1\n- b\n",
    "indent with spaces, not tabs": CLEAN.replace("  name: n1", "\tname: n1"),
    "remove the ``` lines": f"```yaml\n{CLEAN}```\n",
    "no-break spaces": CLEAN.replace("type: ", "type:\xa0", 1),
    "// does not start a comment": "// mine\n" + json.dumps(ITEMS, indent=1),
    "render it first": "type: job.cancelled\njob: {{ name }}\n",
    "line 3: the key 'job' is repeated": "type: job.cancelled\njob: a\njob: b\n",
    "the key 'job' is repeated": '{"type": "job.cancelled", "job": "a", "job": "b"}',
    "'NaN' is not a finite number": '{"type": "job.updated", "job": "a", "priority": NaN}',
    "half of a character": '{"type": "job.cancelled", "job": "a", "id": "\\ud800"}',
    "could not determine a constructor": "!!python/name:os.getcwd ''",
    "event 3: tasks[0].requests.gpu: 'half' is not a quantity": CLEAN.replace("0.5", "half"),
    "event 2: wieght: unknown field; did you mean 'weight'?": CLEAN.replace("weight", "wieght"),
    "'jobs.read' is a query, not an event": "type: jobs.read",
    "the event is over the limit": CLEAN.replace("train.py", "x" * 2**21),
    "is a scenario": sample("scenario.yaml"),
    "is a scheduler config": sample("config.yaml"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    path = write(tmp_path, REFUSED[cause])
    message = refusal(events_in, SAMPLES / "events.yaml", path)
    assert message.startswith(f"{path}: ")
    assert cause in message


def test_broken_json_lines_are_refused_with_the_line(tmp_path):
    assert "line 4" in refusal(events_in, write(tmp_path, LINES[:-5], "a.jsonl"))


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    assert "No such file" in refusal(events_in, tmp_path / "absent.yaml")
    assert "Is a directory" in refusal(events_in, tmp_path)
    assert "ended before" in refusal(events_in, write(tmp_path, gzip.compress(b"a")[:-9], "a.gz"))


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_FILE_BYTES", 2**20)
    path = write(tmp_path, gzip.compress(b" " * 2**21), "a.yaml.gz")
    assert "is over the limit of 1 MiB" in refusal(events_in, path)


def layers(template, count):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.replace('*', f'*a{n}')}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(layers("[*, *, *, *, *, *]", 20), "its aliases expand to over", id="lists"),
        pytest.param(layers("{<<: [*, *, *, *]}", 20), "its aliases expand to over", id="merges"),
        pytest.param(
            f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 1000}]", "its aliases expand to over", id="text"
        ),
        pytest.param(layers("[[[*]]]", 500), "nested more than 64 deep", id="chain"),
        pytest.param("a: &a [*a]", "the alias *a holds itself", id="loop"),
        pytest.param("- " * 10**5, "nested more than 64 deep", id="deep yaml"),
        pytest.param("[" * 10**5, "nested more than 64 deep", id="endless json"),
        pytest.param("[" * 65 + "]" * 65, "nested more than 64 deep", id="deep json"),
    ],
)
def test_a_small_file_cannot_become_enormous(text, cause):
    assert cause in refusal(parse_documents, text)


def test_merged_keys_may_be_overridden_at_any_depth():
    text = "a: &a {1: x, b: x}\ndeep: {er: &b {<<: *a, b: y}}\nc: {<<: *b, d: z, d: z}"
    assert parse_documents(text)[0]["c"] == {"1": "x", "b": "y", "d": "z"}


def queue(name, parent=None):
    return {"type": "queue.configured", "name": name, "parent": parent}


def job(name, **fields):
    return {"type": "job.submitted", "name": name, "tasks": [{}], **fields}


def test_a_queue_moves_ahead_of_its_first_use(translate):
    events, _ = translate(job("a"), job("b", queue="leaf"), queue("leaf", "top"), queue("top"))
    assert [event.name for event in events] == ["a", "top", "leaf", "b"]


def test_cycles_are_refused_with_their_members(translate):
    queues = refusal(translate, queue("a", "b"), queue("b", "c"), queue("c", "a"))
    assert queues == "a cycle among queues: a -> b -> c -> a"
    jobs = refusal(translate, job("a", after=["b"]), job("b", after=["a"]))
    assert jobs == "dependency cycle: a -> b -> a"
