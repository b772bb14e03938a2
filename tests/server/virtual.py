"""Tests of the daemon's timing, on the simulation's clock and network."""

import asyncio
import functools
import inspect

from tests.faults.simulation.loop import Process, run_virtually
from tests.faults.simulation.world import World


class Cluster(World):
    def logged(self, kind):
        return [record for record in self.promise.log.records if record["type"] == kind]

    def phase(self, job):
        return self.promise.log.gangs[job].condition["phase"]

    async def connect(self, sender, *kind):
        process = self.processes[sender] = Process(lambda _: asyncio.Event().wait(), self._on_error)
        return await self.client(sender, process, *kind).__aenter__()

    async def with_nodes(self, count, **settings):
        for index in range(count):
            self.start_node(f"n{index}", **{"lease": 15, "lost_after": 120} | settings)
        await asyncio.sleep(10)
        assert len(self.logged("node.joined")) == count

    def take_down(self, *hosts):
        self.stays_down.update(hosts)
        for host in hosts:
            self.processes[host].crash()


def in_virtual_time(test):
    """The test gets a cluster whose daemon is starting, and the promise is checked throughout."""

    @functools.wraps(test)
    def run(tmp_path, **given):
        async def main():
            with Cluster(tmp_path).running() as cluster:
                cluster.start_daemon()
                cluster.admin = await cluster.connect("admin")
                try:
                    async with asyncio.timeout(10_000):
                        await test(cluster, **given)
                finally:
                    cluster.raise_if_broken()

        run_virtually(main())

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *rest])
    return run


def tasks(replicas=1, cpu=1, seconds="forever"):
    return [{"replicas": replicas, "requests": {"cpu": cpu}, "command": [str(seconds), "0"]}]
