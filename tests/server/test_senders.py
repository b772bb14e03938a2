"""Ids, bad input, and what each kind of sender may do."""

import json

import pytest

from tests.server.test_protocol import finish, job_on, pool
from tests.server.wire import about, job, logged, node


def held(name, **fields):
    return job(name, gates=["g"], **fields)


def submissions(wire, name):
    return [r for r in logged(wire.daemon.data, "job.submitted") if r["name"] == name]


def test_a_repeated_id_gets_the_same_seq_and_changes_nothing(wire):
    event = held("twice", id="twice")
    first, second = wire.exchange([event, event], 2)
    reordered = dict(reversed(event.items()))
    assert [first, second] == wire.exchange(reordered) * 2
    assert [record["seq"] for record in submissions(wire, "twice")] == [first["seq"]]


def test_an_id_with_other_content_is_refused(wire):
    seq = wire.accepted(held("original", id="reused"))
    error = wire.refused(held("impostor", id="reused"))
    assert (error["code"], error["retry"]) == ("conflict", False)
    assert str(seq) in error["message"]
    assert not submissions(wire, "impostor")


def test_ids_belong_to_their_sender_and_their_type(wire):
    wire.accepted(held("ids-a", id=7), held("ids-b", id="7"), sender="ann")
    wire.accepted(held("ids-c", id=7), sender="bob")


def test_an_event_without_an_id_is_accepted_each_time(wire):
    first, second = wire.exchange([pool("anonymous")] * 2, 2)
    assert first["id"] is None
    assert second["seq"] == first["seq"] + 1


def test_a_refusal_is_repeated_although_the_event_would_now_be_valid(wire):
    early = about("not-yet", "job.cancelled", id="too-early")
    error = wire.refused(early)
    wire.accepted(held("not-yet"))
    assert wire.refused(early) == error
    assert wire.query("job.read", job="not-yet")["phase"] == "SchedulingGated"


BAD_EVENTS = {
    "type": ({"type": "job.submited"}, "did you mean 'job.submitted'"),
    "field": (job("bad", role={"replicaz": 2}), "tasks[0].replicaz"),
    "negative": (job("bad", cpu=-1), "tasks[0].requests.cpu"),
    "overflow": (job("bad", cpu=1e30), "tasks[0].requests.cpu"),
    "priority": (job("bad", priority=2**63), "priority"),
    "tasks": (job("bad", 100_001), "replicas"),
    "topic": (job("a/#"), "name"),
    "path": (node("../etc"), "name"),
    "job": (about("nowhere", "job.cancelled"), "unknown job 'nowhere'"),
    "queue": (job("bad", queue="nowhere"), "unknown queue 'nowhere'"),
    "decision": ({"type": "job.bound", "job": "a", "binds": []}, "decision"),
    "stamp": (job("bad", sender="admin"), "sender"),
}


@pytest.mark.parametrize("case", BAD_EVENTS)
def test_a_bad_event_is_explained_and_spares_its_neighbours(wire, case):
    event, cause = BAD_EVENTS[case]
    before, bad, after = wire.send_all([held(f"before-{case}"), event, held(f"after-{case}")])
    assert cause in bad["error"]["message"]
    assert bad["error"]["retry"] is False
    assert after["seq"] == before["seq"] + 1


@pytest.mark.parametrize(
    "payload",
    [b"", b"{", b"[{},", b"\xff\xfe", b"null", b"[7]", b"[" * 100_000, b'{"type": "\xff"}'],
    ids=lambda payload: repr(payload[:12]),
)
def test_an_unreadable_message_gets_a_reply(wire, payload):
    for sender in ("ann", "node-n1"):
        (reply,) = wire.exchange(payload, sender=sender)
        assert reply["id"] is None
        assert reply["error"]["code"] in ("malformed", "invalid")


def test_junk_on_the_daemons_own_topics_is_ignored(wire):
    for junk in (b'{"instance": "\xff"}', b'{"x":' * 5_000, b"7"):
        wire.publish("claim", junk)
    assert wire.query("queues.read")


def test_a_sender_with_an_unsafe_name_is_refused(wire):
    wire.publish("in/" + "x" * (2**16 - 1 - len("gangd/in/")), held("unsafe"))
    assert "sender" in wire.refused(held("unsafe"), sender="-rf")["message"]


def test_a_user_acts_only_on_their_own_jobs(wire):
    wire.accepted(held("anns"), sender="ann")
    for event in (
        about("anns", "job.cancelled"),
        about("anns", "job.updated", priority=1),
        about("anns", "gate.removed", gate="g"),
        node("bobs"),
        {"type": "queue.configured", "name": "bobs"},
    ):
        assert wire.refused(event, sender="bob")["code"] == "forbidden"
    wire.accepted(about("anns", "job.cancelled"), sender="ann")


def test_a_node_speaks_only_for_itself_and_its_tasks(wire):
    wire.accepted(pool("mine"), sender="node-mine")
    wire.accepted(job_on("mine", "mine"))
    bound = wire.expect("out/bind/mine")
    report = about("mine", "task.finished", task="main-0", bind=bound["seq"], exit_code=1)
    beat = {"type": "node.heartbeat", "name": "mine"}
    for event in (report, beat, pool("mine"), {"type": "node.left", "name": "mine"}, held("n")):
        assert wire.refused(event, sender="node-other")["code"] == "forbidden"
    finish(wire, bound, sender="node-mine")


def test_a_gate_keeper_removes_only_its_gate(wire):
    wire.accepted(job("two-gates", gates=["x", "y"]))
    for event in (about("two-gates", "gate.removed", gate="y"), held("x")):
        assert wire.refused(event, sender="gate-x")["code"] == "forbidden"
    wire.accepted(about("two-gates", "gate.removed", gate="x"), sender="gate-x")
    assert wire.query("job.read", job="two-gates")["gates"] == ["y"]


def test_a_watcher_only_queries(wire):
    assert wire.refused(held("watched"), sender="watch-all")["code"] == "forbidden"
    assert "default" in json.dumps(wire.query("queues.read", "watch-all"))
