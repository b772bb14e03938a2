"""One sender's flood delays that sender, and nobody else."""

import itertools
import json
from asyncio import sleep

from gangd.mqtt.link import Outgoing
from gangd.server.inbox import Inbox
from gangd_schemas import limits
from tests.server.virtual import in_virtual_time, tasks
from tests.server.wire import node


def flood(cluster, payload, copies=1):
    """Returns the list that gathers (sender, reply) in the order that the daemon sends them."""
    replies, check = [], cluster.network.on_publish

    def gather(host, message):
        if "/reply/" in message.topic:
            sender = message.topic.rpartition("/")[2]
            replies.extend((sender, reply) for reply in json.loads(message.payload))
        if not message.topic.endswith("/flood"):
            check(host, message)

    cluster.network.on_publish = gather
    for _ in range(copies):
        cluster.network.route(Outgoing("gangd/in/flood", payload))
    return replies


@in_virtual_time
async def test_a_flood_is_refused_at_its_share_while_others_go_first(cluster):
    await cluster.with_nodes(1)
    padded = b'{"type": "queues.read"}'.ljust(2**20)
    replies = flood(cluster, padded, 40)
    await cluster.admin.submit("a", tasks())
    await sleep(5)
    taken = [sender for sender, reply in replies if "error" not in reply]
    refusals = [reply["error"] for _, reply in replies if "error" in reply]
    assert taken.index("admin") < 5
    assert taken.count("flood") + len(refusals) == 40
    assert taken.count("flood") < limits.INBOX_BYTES_PER_SENDER / len(padded)
    assert {(error["code"], error["retry"]) for error in refusals} == {("busy", True)}


@in_virtual_time
async def test_slow_refusals_take_turns_with_others_and_keep_their_order(cluster):
    await cluster.with_nodes(1)
    cluster.clocks.thread_time = itertools.count(step=0.01).__next__
    unknown = [{"id": n, "type": "job.cancelled", "job": "nowhere"} for n in range(300)]
    submission = {"id": 300, "type": "job.submitted", "name": "nowhere", "tasks": tasks()}
    malformed = [{"id": n, "type": "?"} for n in range(301, 600)]
    replies = flood(cluster, json.dumps([*unknown, submission, *malformed]).encode())
    await cluster.admin.submit("a", tasks())
    await sleep(5)
    assert [sender for sender, _ in replies].index("admin") < 300
    answers = sorted((r for sender, r in replies if sender == "flood"), key=lambda r: r["id"])
    assert ["seq" in reply for reply in answers] == [False] * 300 + [True] + [False] * 299


@in_virtual_time
async def test_a_flood_of_queries_gets_a_bounded_answer(cluster):
    await cluster.admin.send_all([node(f"n{n}", labels={"note": "x" * 250}) for n in range(200)])
    replies = flood(cluster, json.dumps([{"type": "nodes.read"}] * 2_000).encode())
    await sleep(5)
    answered = [reply for _, reply in replies if "result" in reply]
    assert [sender for sender, _ in replies].count("flood") == 2_000
    assert 0 < len(json.dumps(answered)) < 16 * 2**20
    assert all(reply["error"]["retry"] for _, reply in replies if "error" in reply)


def test_many_flooding_senders_leave_room_for_a_small_one():
    inbox, payload = Inbox(), bytes(2**20)
    taken = sum(inbox.offer(f"flood{n % 20}", payload) for n in range(1_000))
    assert taken * len(payload) <= inbox.held_bytes <= limits.INBOX_BYTES
    assert not inbox.offer("flood99", payload)
    assert inbox.offer("ann", b"{}")
    while inbox:
        inbox.take()
    assert inbox.held_bytes == 0
