"""Each event and query, on Mosquitto and on the embedded broker."""

import json

from tests.server.wire import about, job, logged, node
from tests.support.processes import wait_until


def pool(name, cpu=4, **fields):
    """A node that takes only the jobs made by `job_on`."""
    taints = [{"key": name, "effect": "NoSchedule"}]
    return node(name, cpu, labels={"pool": name}, taints=taints, **fields)


def job_on(where, name, replicas=1, cpu=1, role=None, **fields):
    keep_to = {"node_selector": {"pool": where}, "tolerations": [{"key": where}]}
    return job(name, replicas, cpu, keep_to | (role or {}), **fields)


def finish(wire, bound, exit_code=0, sender="admin"):
    reports = [
        about(bound["job"], "task.finished", task=b["task"], bind=bound["seq"], exit_code=exit_code)
        for b in bound["binds"]
    ]
    return wire.accepted(*reports, sender=sender)


def test_a_gang_is_bound_in_one_record_and_completes(wire):
    submitted = wire.accepted(pool("whole"), job_on("whole", "whole", 3))
    bound = wire.expect("out/bind/whole", type="job.bound", job="whole")
    assert bound["binds"] == [{"task": f"main-{n}", "node": "whole", "gpus": []} for n in range(3)]
    assert bound["seq"] > submitted
    assert bound["epoch"] == wire.until_online()["epoch"]
    wire.expect("out/condition/whole", phase="Running", condition="Scheduled", severity="Normal")
    wire.accepted(about("whole", "task.started", task="main-0", bind=bound["seq"]))
    finish(wire, bound)
    wire.expect("out/condition/whole", phase="Completed")


def test_a_reply_names_the_record_that_is_on_disk(wire):
    (reply,) = wire.exchange({"id": "lone", **job("lone", gates=["g"])}, sender="ann")
    record = logged(wire.daemon.data)[reply["seq"] - 1]
    assert reply == {"id": "lone", "seq": record["seq"]}
    assert record.items() >= {"type": "job.submitted", "name": "lone", "sender": "ann"}.items()


def test_a_gang_that_does_not_fit_says_why_and_starts_when_room_comes(wire):
    wire.accepted(pool("tight"), job_on("tight", "tight-a", 2), job_on("tight", "tight-b", 3))
    waiting = wire.expect("out/condition/tight-b", condition="Unschedulable", severity="Warning")
    assert (waiting["phase"], waiting["reason"]) == ("Inqueue", "NotEnoughResources")
    assert waiting["message"].startswith("3/3 tasks in gang unschedulable: pod group is not ready")
    finish(wire, wire.expect("out/bind/tight-a"))
    assert len(wire.expect("out/bind/tight-b")["binds"]) == 3


def test_a_gate_holds_a_job_until_its_keeper_removes_it(wire):
    wire.accepted(pool("gated"), job_on("gated", "gated", gates=["data"]))
    wire.expect("out/condition/gated", phase="SchedulingGated")
    lifted = wire.accepted(about("gated", "gate.removed", gate="data"), sender="gate-data")
    assert wire.expect("out/bind/gated")["seq"] > lifted


def test_an_open_job_starts_once_enough_tasks_are_added(wire):
    short = job_on("open", "open", open=True, min_available=2)
    wire.accepted(pool("open"), short)
    wire.expect("out/condition/open", reason="NotEnoughTasks")
    wire.accepted(about("open", "tasks.added", tasks=short["tasks"]))
    assert [b["task"] for b in wire.expect("out/bind/open")["binds"]] == ["main-0", "main-1"]


def test_a_new_time_limit_stops_a_running_job(wire):
    wire.accepted(pool("limit"), job_on("limit", "limit"))
    wire.accepted(about("limit", "job.updated", time_limit=0.05))
    wire.expect("out/evict/limit", reason="TimeLimit", tasks=["main-0"])
    wire.expect("out/condition/limit", phase="Failed")


def test_a_cancelled_job_frees_its_name_only_with_its_room(wire):
    again = job_on("cancel", "cancel")
    first = wire.accepted(pool("cancel"), again)
    bound = wire.expect("out/bind/cancel")
    wire.accepted(about("cancel", "job.cancelled"))
    wire.expect("out/evict/cancel", reason="Cancelled")
    assert wire.refused(again)["code"] == "conflict"
    finish(wire, bound, 143)
    wire.accepted(again)
    late = about("cancel", "task.finished", task="main-0", bind=bound["seq"], exit_code=0)
    assert wire.refused(late)["code"] == "stale"
    assert wire.refused(about("cancel", "job.cancelled", submitted=first))["code"] == "stale"
    assert wire.refused(about("cancel", "job.cancelled", epoch="another"))["code"] == "stale"


def test_the_tasks_of_a_node_that_leaves_are_lost_without_an_eviction(wire):
    wire.accepted(pool("leaves"), job_on("leaves", "leaves"))
    left = wire.accepted({"type": "node.left", "name": "leaves"})
    wire.expect("out/condition/leaves", reason="NeverFits")
    assert [d["type"] for d in wire.decisions(left)] == ["podgroup.condition"]


def test_a_drained_node_gives_up_its_tasks_until_it_is_uncordoned(wire):
    wire.accepted(pool("drain"), job_on("drain", "drain"))
    wire.accepted({"type": "node.cordoned", "name": "drain", "drain": True})
    wire.expect("out/evict/drain", reason="Drained")
    finish(wire, wire.expect("out/bind/drain"), 143)
    since = len(wire.heard)
    opened = wire.accepted({"type": "node.uncordoned", "name": "drain"})
    assert wire.expect("out/bind/drain", since)["seq"] > opened


def test_a_queue_limits_its_jobs(wire):
    queue = {"type": "queue.configured", "name": "small", "capability": {"cpu": 1}}
    wire.accepted(pool("quota"), queue, job_on("quota", "quota", 2, queue="small"))
    wire.expect("out/condition/quota", reason="QueueLimit")
    assert "small" in [row["name"] for row in wire.query("queues.read")]


def test_a_dot_in_a_name_is_a_tilde_in_a_topic(wire):
    wire.accepted(pool("dots"), job_on("dots", "v1.2", gates=["a.b"]))
    wire.accepted(about("v1.2", "gate.removed", gate="a.b"), sender="gate-a~b")
    wire.expect("out/bind/v1~2", job="v1.2")


def test_only_the_node_hears_a_command_and_its_environment(wire):
    role = {"command": ["secret-program"], "env": {"TOKEN": "secret-value"}}
    wire.accepted(pool("private"), job_on("private", "private", role=role))
    wire.expect("out/condition/private", phase="Running")
    wait_until(lambda: "secret-value" in json.dumps(wire.on("node/private")))
    history = wire.query("history.read", "watch-all", job="private")
    assert history[0]["name"] == "private"
    seen = [wire.on("out/"), wire.decisions(), wire.query("jobs.read", "watch-all"), history]
    assert "secret" not in json.dumps(seen)


def test_out_records_form_one_chain_that_a_query_gives_too(wire):
    wire.accepted(pool("chain"), *(job_on("chain", f"chain-{n}") for n in range(6)))
    wire.expect("out/condition/chain-5")
    read = wire.decisions()
    assert [record["prev"] for record in read] == [0] + [record["seq"] for record in read[:-1]]
    wire.expect("status", online=True, last=read[-1]["seq"])
    wait_until(lambda: {r["seq"]: r for r in wire.on("out/") if r} == {r["seq"]: r for r in read})


def test_listings_page_by_name_and_are_never_logged(wire):
    names = [f"zz-page-{n}" for n in range(5)]
    wire.accepted(*map(pool, names), *(job(name, gates=["g"]) for name in names))
    before = logged(wire.daemon.data)
    for kind in ("nodes.read", "jobs.read"):
        pages = [wire.query(kind, after=after, limit=2) for after in ("zz", *names[1::2], names[4])]
        assert [[row["name"] for row in page] for page in pages] == [
            *(names[:2], names[2:4], names[4:], [])
        ]
    assert wire.query("job.read", job=names[0])["phase"] == "SchedulingGated"
    assert wire.query("job.read", job="nowhere") is None
    assert "Gates hold 1 task: g" in json.dumps(wire.query("why.read", job=names[0]))
    assert logged(wire.daemon.data) == before


def test_a_condition_is_retained_until_its_job_is_forgotten(wire):
    wire.accepted(job("kept", gates=["g"]), job("fleeting", gates=["g"], ttl=0.05))
    wire.accepted(about("fleeting", "job.cancelled"))
    wait_until(lambda: None in wire.on("out/condition/fleeting"))
    with wire.newcomer() as late:
        late.expect("out/condition/kept", phase="SchedulingGated")
        late.until_online()
        late.query("queues.read")
        assert not late.on("out/condition/fleeting")
        assert not late.on("out/bind/")


def test_a_late_will_is_corrected(wire):
    epoch, since = wire.until_online()["epoch"], len(wire.heard)
    wire.publish("status", {"online": False}, retain=True)
    wire.expect("status", since, online=False)
    wait_until(lambda: wire.on("status")[-1]["online"])
    with wire.newcomer() as late:
        assert late.until_online()["epoch"] == epoch
