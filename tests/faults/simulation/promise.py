"""The promise, checked at each commit, each publication and each start of a task.

It reads the committed rows as plain JSON, and uses none of the daemon's code.
"""

import asyncio
import json
from collections import Counter

OUT_TYPES = ("job.bound", "job.evicted", "podgroup.condition")
ENDED = ("Completed", "Failed", "Cancelled")


class Gang:
    def __init__(self, submission):
        (role,) = submission["tasks"]
        self.cpus = role["requests"]["cpu"]
        self.minimum = submission.get("min_available", role.get("replicas", 1))
        self.live = {}
        """Each task's node and bind."""
        self.stopping = set()
        self.succeeded = set()
        self.condition = None
        self.is_forgotten = False

    @property
    def active(self):
        return self.live.keys() - self.stopping

    @property
    def is_whole(self):
        return len(self.active | self.succeeded) >= self.minimum

    def release(self, task):
        del self.live[task]
        self.stopping.discard(task)


class Log:
    """What is committed under one epoch."""

    def __init__(self, require):
        self._require = require
        self.records = []
        self.events = {}
        self.refused_until_s = {}
        self.gangs = {}
        self.cpus = {}
        self.out = []

    def add(self, record):
        require, kind, seq = self._require, record["type"], record["seq"]
        require(seq == len(self.records) + 1, f"the log has a gap before seq {seq}")
        if self.records:
            require(record["time_ms"] >= self.records[-1]["time_ms"], f"time goes back at {seq}")
        self.records.append(record)
        if "id" in record:
            key = record["sender"], record["id"]
            require(key not in self.events, f"an event is in the log twice: {key}")
            is_refused = self.refused_until_s.get(key, 0) > asyncio.get_running_loop().time()
            require(not is_refused, f"a refused event is in the log: {key}")
            self.events[key] = seq
        if kind in OUT_TYPES:
            before = self.out[-1]["seq"] if self.out else 0
            require(record["prev"] == before, f"the chain of prev breaks at {seq}")
            self.out.append(record)
        if fold := getattr(self, "_" + kind.replace(".", "_"), None):
            fold(record, self.gangs.get(record.get("job")))

    def _node_joined(self, record, _):
        self.cpus[record["name"]] = record["resources"]["cpu"]

    def _node_lost(self, record, _):
        for gang in self.gangs.values():
            for task in [task for task, (node, _) in gang.live.items() if node == record["name"]]:
                gang.release(task)

    def _job_submitted(self, record, _):
        self.gangs[record["name"]] = Gang(record)

    def _job_bound(self, record, gang):
        for bind in record["binds"]:
            self._require(bind["task"] not in gang.live, f"a task is bound twice: {record}")
            gang.live[bind["task"]] = bind["node"], record["seq"]
        self._require(gang.is_whole, f"half a gang is bound: {record}")
        used = Counter()
        for other in self.gangs.values():
            for node, _ in other.live.values():
                used[node] += other.cpus
        self._require(used <= Counter(self.cpus), f"a node is over-committed: {record}")

    def _job_evicted(self, record, gang):
        gang.stopping.update(record["tasks"])

    def _job_requeued(self, record, gang):
        gang.succeeded.difference_update(record.get("tasks", list(gang.succeeded)))

    def _task_finished(self, record, gang):
        task = record["task"]
        self._require(gang.live[task][1] == record["bind"], f"another bind finishes: {record}")
        if record["exit_code"] == 0 and task not in gang.stopping:
            gang.succeeded.add(task)
        gang.release(task)

    def _podgroup_condition(self, record, gang):
        gang.condition = record

    def _jobs_forgotten(self, record, _):
        for name in record["jobs"]:
            self.gangs[name].is_forgotten = True


class Promise:
    def __init__(self, topics):
        self._topics = topics
        self.broken = []
        self.log = Log(self.require)
        self.epoch = None
        self.logs = {}
        """By epoch."""
        self._binds = set()
        self._started = set()

    def require(self, holds, problem):
        """Does not raise, since the code under test might catch that."""
        if not holds:
            self.broken.append(problem)

    def on_restore(self, connection):
        self.log = Log(self.require)
        self.on_commit(connection)

    def on_commit(self, connection):
        log = self.log
        (self.epoch,) = connection.execute("SELECT value FROM meta WHERE key = 'epoch'").fetchone()
        self.logs[self.epoch] = log
        rows = connection.execute("SELECT body FROM records WHERE seq > ?", [len(log.records)])
        for record in [json.loads(body) for (body,) in rows]:
            log.add(record)
            for bind in record["binds"] if record["type"] == "job.bound" else ():
                key = record["job"], bind["task"], record["seq"], record["time_ms"]
                self._binds.add((bind["node"], key))
        # What a failed cycle leaves undone, the next round does.
        if log.records and log.records[-1]["type"] != "cycle.failed":
            for name, gang in log.gangs.items():
                self.require(gang.is_whole or not gang.active, f"half of the gang {name} is left")

    def on_publish(self, host, message):
        if host != "daemon" or not message.payload:
            return
        _, kind, *names = message.topic.split("/")
        told, log = json.loads(message.payload), self.log
        if kind == "reply":
            for reply in told:
                self._check_reply((names[0], reply["id"]), reply)
        elif kind == "out":
            self.check_decision(told)
        elif kind == "node":
            self.require(told["version"] <= len(log.records), "a node is told what is not logged")
        elif kind == "status":
            self.require(told.get("last", 0) <= len(log.records), "the status is ahead of the log")

    def _check_reply(self, key, reply):
        logged = self.log.events.get(key)
        if "seq" in reply:
            self.require(logged == reply["seq"], f"a replied event is not in the log: {key}")
        elif "error" in reply:
            self.require(logged is None, f"a logged event is refused: {key}")
            if not reply["error"]["retry"]:
                self.log.refused_until_s.setdefault(key, asyncio.get_running_loop().time() + 599)

    def check_decision(self, told):
        records = self.logs[told.pop("epoch")].records
        logged = records[told["seq"] - 1 : told["seq"]]
        self.require(logged == [told], f"a published decision is not in the log: {told}")

    def on_start(self, machine, launch):
        key = tuple(launch.key)
        self.require(key not in self._started, f"a bind starts twice: {key}")
        self.require((machine.name, key) in self._binds, f"a task starts unbound: {key}")
        self._started.add(key)
        others = [machine.launches[running] for running in machine.running]
        used = sum(each.requests["cpu"] for each in [launch, *others]) / 1000
        self.require(used <= machine.cpus, f"{machine.name} runs more than it has room for")
