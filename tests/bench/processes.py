"""Real processes on a real cluster: Mosquitto with TLS and the ACL, and a log that is synced."""

import asyncio
import os
import statistics
import time
from contextlib import contextmanager

import psutil

from gangd.mqtt.client import Subscriber
from gangd_schemas.records import ENDED_PHASES, Condition, Phase
from tests.agent.clusters import Enrolled, open_folder
from tests.bench.figures import Figure
from tests.support.processes import Services

NODES, CPUS = 4, 4
STARTS, TASKS, LISTINGS, IDLE_S = 200, 2000, 20, 20


@contextmanager
def _cluster(nodes=NODES):
    with open_folder() as folder, Services(folder) as services:
        cluster = Enrolled(services)
        names = [f"n{n}" for n in range(nodes)]
        cluster.agents = [cluster.agent(name, f"--resources=cpu={CPUS}") for name in names]
        cluster.admin.until_ready(*names)
        yield cluster


def _role(*command, replicas=1):
    return [{"replicas": replicas, "requests": {"cpu": 1}, "command": command}]


async def _completed(decisions, jobs):
    left = set(jobs)
    async for record in decisions:
        if isinstance(record, Condition) and record.phase in ENDED_PHASES:
            assert record.phase is Phase.COMPLETED, record.message
            left.discard(record.job)
            if not left:
                return


def bench_start_latency():
    """Up to the task's own reading of the clock, so its shell's start counts too."""

    async def measure(cluster):
        stamp, waits_ms = cluster.folder / "stamp", []
        stamp.touch()
        os.chmod(stamp, 0o666)
        async with Subscriber(cluster.admin.broker) as client:
            decisions = client.decisions()
            for n in range(STARTS):
                sent_ns = time.time_ns()
                await client.submit(f"j{n}", _role("sh", "-c", f"exec date +%s%N >{stamp}"))
                await _completed(decisions, [f"j{n}"])
                waits_ms.append((int(stamp.read_text()) - sent_ns) / 1e6)
        return waits_ms

    with _cluster() as cluster:
        waits_ms = asyncio.run(measure(cluster))
    p50, p99 = statistics.median(waits_ms), statistics.quantiles(waits_ms, n=100)[98]
    work = f"Submit to process start, {STARTS} jobs in turn"
    yield Figure(work, f"p50 {p50:.1f} ms, p99 {p99:.1f} ms", "p50 under 25 ms", p50 < 25)


def bench_task_rate():
    def job(name, replicas):
        tasks = _role("/bin/true", replicas=replicas)
        return {"type": "job.submitted", "name": name, "tasks": tasks, "array": replicas > 1}

    async def measure(broker):
        shapes = {
            "one array": [job("array", TASKS)],
            "a job each": [job(f"j{n}", 1) for n in range(TASKS)],
        }
        rates = {}
        async with Subscriber(broker) as client:
            decisions = client.decisions()
            for shape, jobs in shapes.items():
                started_s = time.perf_counter()
                assert all(reply.seq for reply in await client.send_all(jobs))
                await _completed(decisions, [each["name"] for each in jobs])
                rates[shape] = TASKS / (time.perf_counter() - started_s)
        return rates

    with _cluster() as cluster:
        rates = asyncio.run(measure(cluster.admin.broker))
    for shape, rate in rates.items():
        work = f"{TASKS:,} `/bin/true` tasks, {shape}, on {NODES} agents of {CPUS} cpus"
        yield Figure(work, f"{rate:.0f} tasks/s", "200 or more", rate >= 200)


def bench_listing():
    with _cluster(nodes=1) as cluster:
        jobs = [
            {"type": "job.submitted", "name": f"j{n}", "tasks": _role("true"), "gates": ["held"]}
            for n in range(100)
        ]
        cluster.admin.ask(lambda client: client.send_all(jobs))
        times_ms = []
        for _ in range(LISTINGS):
            started_s = time.perf_counter()
            listed = cluster.admin.gangd("jobs").stdout
            times_ms.append((time.perf_counter() - started_s) * 1000)
            assert len(listed.splitlines()) == len(jobs) + 1
    median = statistics.median(times_ms)
    work = f"`gangd jobs` with {len(jobs)} jobs, from start to exit"
    yield Figure(work, f"{median:.0f} ms", "under 300 ms", median < 300)


def bench_idle_agent():
    with _cluster(nodes=1) as cluster:
        cluster.admin.submit("first", "true")
        cluster.admin.ended("first")
        agent = psutil.Process(cluster.agents[0].process.pid)
        share = agent.cpu_percent(IDLE_S)
        resident_mb = sum(each.memory_info().rss for each in (agent, *agent.children())) / 1e6
    yield Figure(
        "An idle agent's RSS, with its forker's",
        f"{resident_mb:.1f} MB",
        "under 50 MB",
        resident_mb < 50,
    )
    yield Figure(f"Its cpu, over {IDLE_S} s", f"{share:.2f}% of a core", "near 0%", share < 0.5)
