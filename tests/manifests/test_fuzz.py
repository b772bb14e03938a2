"""Damaged input gives a result that the engine can take, or a GangdError; never a crash or a hang.

FUZZ_EXAMPLES=20000 pytest tests/manifests/test_fuzz.py  runs these for longer.
"""

import copy
import json
import os
import time
from contextlib import contextmanager, suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gangd.manifests.event_files import read_events
from gangd.manifests.scheduler_config import read_policy
from gangd.simulation.scenario import read_scenario
from gangd.simulation.traces import read_openb, read_swf
from gangd_schemas import limits
from gangd_schemas.codec import decode_inbound, encode, peek_id, split_payload
from gangd_schemas.errors import GangdError, RefusedError
from gangd_schemas.events import Event, JobSubmitted, NodeJoined, QueueConfigured, Role
from gangd_schemas.quantities import UNIT, parse_duration_ms, parse_quantity
from tests.manifests import test_config, test_volcano_jobs, test_volcano_queues
from tests.manifests.files import SAMPLES, sample, write
from tests.schemas.test_bad_events import INVALID
from tests.support.lab import Lab

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "80")))

KEYS = [
    *(
        f
        for kind in (JobSubmitted, NodeJoined, QueueConfigured, Role)
        for f in kind.__struct_fields__
    ),
    *("type", "kind", "items", "data", "spec", "value", "events", "at", "runs_for", "exit_code"),
]
WORDS = [
    *("", " ", "*", "-1", "1e999", "nan", "1Pi", "0.0001", "main", "root", "a/b", "$(A)", "\0"),
    *("\ud800", "é", "x" * 300, "Job", "Queue", "PodGroup", "PriorityClass", "ConfigMap", "List"),
    *("tasks.added", "job.updated", "node.left", "never", "true", "a` - at `$[9]", "RestartTask"),
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\t\r\n\"'[]{},:;#&*!|>-?%.e9"),
    *(b"&a ", b"*a ", b"<<: ", b"? ", b"---\n", b"\\u", b"\\ud800", b"9" * 5000, b"1e999", b"null"),
    *(b"!!" + tag + b" " for tag in b"int str set binary map seq null float merge value".split()),
]
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([0, 1, 2, -1, 0.5, 2**31, 2**63, 10**40, 1e308]),
    st.sampled_from(WORDS),
    st.text(max_size=4),
)
keys = st.sampled_from(KEYS + WORDS)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


def documents_of(name):
    return list(yaml.safe_load_all(sample(name)))


EVENTS = [*documents_of("events.yaml")[0], *(e for e in INVALID.values() if len(str(e)) < 500)]
MANIFESTS = [
    *documents_of("volcano.yaml"),
    *(
        table[key]
        for table in (test_volcano_jobs.NOTICES, test_volcano_jobs.REFUSED)
        for key in table
    ),
    *test_volcano_queues.REFUSED.values(),
]


def slots(value):
    own = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    return [slot for key in own for slot in [(value, key), *slots(value[key])]]


@st.composite
def reshaped(draw, originals):
    """JSON in which a few values are replaced, added, moved or gone."""
    document = [copy.deepcopy(originals[draw(st.integers(0, len(originals) - 1))])]
    for _ in range(draw(st.integers(1, 3))):
        found = slots(document)
        position = st.integers(0, len(found) - 1)
        (owner, key), (other, other_key) = found[draw(position)], found[draw(position)]
        change = draw(st.sampled_from(["replace", "add", "move", "drop"]))
        if change == "drop" and owner is not document:
            del owner[key]
        elif change == "move":
            owner[key] = copy.deepcopy(other[other_key])
        else:
            owner[draw(keys) if change == "add" and isinstance(owner, dict) else key] = draw(values)
    return json.dumps(document[0]).encode()


@st.composite
def garbled(draw, text):
    data = text.encode()
    for _ in range(draw(st.integers(1, 3))):
        starts = [n + 1 for n, byte in enumerate(data) if byte in b" ,\n"]
        start = draw(st.sampled_from([0, *starts]) | st.integers(0, len(data)))
        data = (
            data[:start] + draw(st.sampled_from(PIECES)) + data[start + draw(st.integers(0, 6)) :]
        )
    return data


@contextmanager
def read_or_refused_quickly():
    started_s = time.process_time()
    try:
        yield
    except GangdError as error:
        assert 0 < len(str(error).encode()) < 2000
    assert time.process_time() - started_s < 5


def play(events):
    lab = Lab()
    lab.node("n0", cpu=4, gpu=2)
    for event in events:
        assert decode_inbound(encode(event)) == event
        with suppress(RefusedError):
            lab.engine.accept(event, "admin", 0)
    return lab


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize(
    ("parse", "most"),
    [(parse_quantity, limits.AMOUNT * UNIT), (parse_duration_ms, limits.DURATION_S * 1000)],
)
@fuzz
@given(
    st.text("0123456789.eE+- :kKMGimshdw", max_size=12) | st.integers() | st.floats() | st.text()
)
def test_any_amount_or_duration_is_in_range_or_named_in_the_error(parse, most, text):
    try:
        assert 0 <= parse(text) <= most
    except ValueError as error:
        assert str(error).startswith(repr(text)[:10])


@fuzz
@given(reshaped(EVENTS) | garbled(json.dumps(EVENTS[:4])))
def test_any_message_is_decoded_or_refused(payload):
    events = []
    with read_or_refused_quickly():
        for item in split_payload(payload):
            encode(peek_id(item))
            events.append(decode_inbound(item))
    play(event for event in events if isinstance(event, Event)).settle()


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(reshaped(EVENTS) | garbled(sample("events.yaml")), id="events"),
        pytest.param(reshaped(MANIFESTS) | garbled(sample("volcano.yaml")), id="manifests"),
    ],
)
@fuzz
@given(st.data())
def test_any_file_of_events_is_read_or_refused(folder, contents, data):
    path, found = write(folder, data.draw(contents)), []
    with read_or_refused_quickly():
        found = read_events([path], print)
    play(event for _, event in found).settle()


@fuzz
@given(reshaped([*documents_of("config.yaml"), test_config.SCHEDULER]) | garbled(test_config.CLEAN))
def test_any_config_is_read_or_refused(folder, content):
    with read_or_refused_quickly():
        encode(read_policy(write(folder, content), print).config)


@fuzz
@given(reshaped(documents_of("scenario.yaml")) | garbled(sample("scenario.yaml")))
def test_any_scenario_is_read_or_refused(folder, content):
    with read_or_refused_quickly():
        times = [a.at_ms for a in read_scenario(write(folder, content), print).arrivals]
        assert times == sorted(times)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("log.swf", read_swf),
        ("nodes.csv", lambda path: read_openb([path, SAMPLES / "pods.csv"])),
        ("pods.csv", lambda path: read_openb([path, SAMPLES / "nodes.csv"])),
    ],
)
@fuzz
@given(st.data())
def test_any_trace_is_read_or_refused(folder, name, read, data):
    path, arrivals = write(folder, data.draw(garbled(sample(name))), name), []
    with read_or_refused_quickly():
        arrivals = read(path).arrivals
    play(arrival.record for arrival in arrivals).settle()
