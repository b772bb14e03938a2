"""Steady work against real processes, and the count of what was lost or doubled."""

import asyncio
import itertools
from collections import Counter
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from gangd.mqtt.broker import Broker
from gangd.mqtt.client import Client, Subscriber
from gangd.waiting import stop_task
from gangd_schemas.records import Condition, JobBound
from tests.server.wire import about, job, logged, node
from tests.support.processes import PATIENCE_S


class Tally(NamedTuple):
    jobs: int
    lost: int
    doubled: int


class Load:
    """Users submit gangs of two. Unless agents run `command`, an executor ends each at once."""

    def __init__(self, urls, command=None, most_unended=200, users=4):
        self._broker = Broker(()).at(*urls)
        self._role = {"command": command} if command else None
        self._users = users
        self._room = asyncio.Semaphore(most_unended)
        self._reports = asyncio.Queue()
        self._names = (f"j{n}" for n in itertools.count())
        self._is_stopping = False
        self._tasks = []
        self.replied = {}
        self.heard = []
        self.ended = {}

    @asynccontextmanager
    async def running(self):
        """Leaving it waits until every job has ended."""
        async with Subscriber(self._broker) as admin:
            if not self._role:
                await admin.send(node("n1", 1000))
            users = [asyncio.ensure_future(self._submit(f"user{n}")) for n in range(self._users)]
            self._tasks = users + [asyncio.ensure_future(f(admin)) for f in (self._hear, self._end)]
            try:
                yield self
                self._is_stopping = True
                await self.until(lambda: all(user.done() for user in users))
                await self.until(lambda: self.ended.keys() >= self.replied.keys())
            finally:
                for task in self._tasks:
                    await stop_task(task)

    async def until(self, condition):
        async with asyncio.timeout(2 * PATIENCE_S):
            while not condition():
                for task in self._tasks:
                    if task.done():
                        task.result()
                await asyncio.sleep(0.005)

    async def progress(self, jobs=1):
        """Waits for this many more submissions to be answered."""
        target = len(self.replied) + jobs
        await self.until(lambda: len(self.replied) >= target)

    async def _submit(self, user):
        async with Client(self._broker, sender=user) as client:
            while not self._is_stopping:
                names = []
                while not names or (len(names) < 10 and not self._room.locked()):
                    await self._room.acquire()
                    names.append(next(self._names))
                jobs = [job(name, 2, role=self._role, max_retries=5) for name in names]
                replies = await client.send_all(jobs)
                assert all(reply.seq for reply in replies)
                self.replied |= {name: r.seq for name, r in zip(names, replies, strict=True)}

    async def _hear(self, admin):
        async for record in admin.decisions():
            self.heard.append(msgspec.json.decode(msgspec.json.encode(record)))
            if isinstance(record, JobBound) and not self._role:
                for bind in record.binds:
                    where = {"task": bind.task, "bind": record.seq}
                    self._reports.put_nowait(
                        about(record.job, "task.finished", exit_code=0, **where)
                    )
            elif isinstance(record, Condition) and record.condition == "Ended":
                self.ended[record.job] = record.phase
                self._room.release()

    async def _end(self, admin):
        while True:
            events = [await self._reports.get()]
            events += [self._reports.get_nowait() for _ in range(self._reports.qsize())]
            assert all(reply.seq for reply in await admin.send_all(events))

    def tally(self, folder):
        log = logged(folder)
        assert [record["seq"] for record in log] == list(range(1, len(log) + 1))
        submitted = {r["name"]: r["seq"] for r in log if r["type"] == "job.submitted"}
        decided = {r["seq"]: r for r in log if "prev" in r}
        heard = {r["seq"]: {k: v for k, v in r.items() if k != "epoch"} for r in self.heard}
        lost = sum(submitted.get(name) != seq for name, seq in self.replied.items())
        lost += sum(decided.get(seq) != heard.get(seq) for seq in heard.keys() | decided.keys())
        lost += sum(phase != "Completed" for phase in self.ended.values())
        once = Counter((r["sender"], r["id"]) for r in log if "id" in r)
        once.update(r["name"] for r in log if r["type"] == "job.submitted")
        once.update(r["seq"] for r in self.heard)
        if not self._role:
            once.update(("bound", r["job"]) for r in log if r["type"] == "job.bound")
        return Tally(len(self.replied), lost, once.total() - len(once))


async def kill_again_and_again(load, victims, random, kills):
    """Each dies while work flows, and the next only once work flows again."""
    for victim in itertools.islice(itertools.cycle(victims), kills):
        await load.progress(5)
        await asyncio.sleep(random.uniform(0, 0.2))
        victim.kill()
        victim.start()
    await load.progress(5)
