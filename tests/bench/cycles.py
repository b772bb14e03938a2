"""One cycle in memory, under the default config."""

import os
import random
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

from gangd_schemas.codec import encode
from gangd_schemas.events import TaskFinished
from tests.bench.figures import Figure
from tests.bench.scan import scan_seconds
from tests.bench.workloads import best_of, bound_tasks, engine_with, gangs, nodes, own_shape
from tests.support.lab import EVICTING
from tests.support.mixed_gangs import mixed_gang_outcome
from tests.support.processes import GANGD


def _cycle(events, runs=3):
    return best_of(runs, lambda: engine_with(events), lambda engine: engine.settle(0))


def _rate(work, events, unit, target):
    seconds, engine = _cycle(events)
    count = bound_tasks(engine)
    assert count == 10_000
    baseline = f"scan: {count / scan_seconds(events):,.0f} {unit}/s"
    rate = count / seconds
    return Figure(work, f"{rate:,.0f} {unit}/s", f"{target:,}", rate >= target, baseline)


def bench_w1():
    yield _rate("W1: 100 gangs of 100, 1,000 nodes", nodes(1000) + gangs(100, 100), "tasks", 50_000)


def bench_w2():
    yield _rate(
        "W2: 10,000 one-task jobs, 1,000 nodes", nodes(1000) + gangs(10_000, 1), "jobs", 8000
    )


def bench_w3():
    events = nodes(10_000) + gangs(1000, 100)
    with tempfile.TemporaryDirectory() as folder:
        scenario, log = Path(folder, "w3.json"), Path(folder, "log.jsonl")
        scenario.write_bytes(encode({"events": events}))
        started = time.perf_counter()
        with log.open("wb") as output:
            process = subprocess.Popen([*GANGD, "simulate", scenario, "--json"], stdout=output)
            _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        assert log.read_bytes().count(b'"task":') == 100_000
    scan_s, megabytes = scan_seconds(events, runs=1), usage.ru_maxrss / 1000
    yield Figure(
        "W3: 1,000 gangs of 100, 10,000 nodes, all of `gangd simulate --json`",
        f"{seconds:.1f} s, {megabytes:.0f} MB",
        "1.5 x the scan, 400 MB",
        seconds <= 1.5 * scan_s and megabytes < 400,
        f"scan: {scan_s:.1f} s",
    )


def bench_idle_cycle():
    _, engine = _cycle(nodes(1000) + gangs(100, 100), runs=1)
    seconds, _ = best_of(3, lambda: engine, lambda _: [engine.run_cycle(0) for _ in range(1000)])
    yield Figure("W5: an idle cycle after W1", f"{seconds * 1000:.0f} µs")


def bench_long_backlog():
    def blocked(n):
        return own_shape(n) | {"gpu": 8}

    running = gangs(1000, 100, lambda n: {"cpu": 0.5, "gpu": 0.08})
    engine = engine_with(nodes(1000) + running)
    engine.settle(0)
    for job in gangs(10_000, 2, blocked, "blocked"):
        engine.accept(job, "admin", 0)
    engine.settle(0)

    def come_and_go(_):
        for job in gangs(100, 1, prefix="probe"):
            engine.accept(job, "admin", 0)
            engine.settle(0)
            (bind,) = engine.cluster.jobs[job.name].binds.values()
            engine.accept(TaskFinished(0, job=job.name, task="main-0", bind=bind.seq), "admin", 0)
            engine.settle(0)

    seconds, _ = best_of(3, lambda: None, come_and_go)
    work = "Starting and ending a job beside 100,000 tasks and 10,000 blocked jobs, a shape each"
    yield Figure(work, f"{seconds * 10:.2f} ms")


def bench_preemption():
    for size, kind in ((8, "whole-node"), (1, "one-GPU")):

        def full(size=size):
            running = gangs(8000 // size, 1, lambda n: {"cpu": 8 * size, "gpu": size})
            engine = engine_with(nodes(1000) + running, EVICTING)
            engine.settle(0)
            (urgent,) = gangs(1, 64, lambda n: {"cpu": 64, "gpu": 8}, "urgent", priority=1)
            engine.accept(urgent, "admin", 0)
            return engine

        seconds, engine = best_of(3, full, lambda engine: engine.settle(0))
        assert len(engine.cluster.jobs["urgent0"].promise) == 64
        work = f"Preempting {kind} jobs for a 64-node gang, 1,000 full nodes"
        yield Figure(work, f"{seconds * 1000:.0f} ms", "100 ms", seconds < 0.1)


def _peak_bytes(events):
    tracemalloc.start()
    engine_with(events).settle(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def bench_scaling():
    sizes = {"jobs": ((1000, 1000), (1000, 10_000)), "nodes": ((1000, 2000), (10_000, 2000))}
    for grown, pair in sizes.items():
        for shapes, options in (("one shape", {}), ("a shape each", {"requests": own_shape})):
            small, large = (nodes(count) + gangs(jobs, 1, **options) for count, jobs in pair)
            slower = _cycle(large)[0] / _cycle(small)[0]
            larger = _peak_bytes(large) / _peak_bytes(small)
            measured = f"{slower:.1f} x the time, {larger:.1f} x the memory"
            yield Figure(
                f"Ten times the {grown}, {shapes}", measured, "12 x", max(slower, larger) <= 12
            )


def bench_mixed_gangs():
    outcomes = [found for seed in range(5000) if (found := mixed_gang_outcome(random.Random(seed)))]
    missed = len(outcomes) - outcomes.count("Scheduled")
    yield Figure(
        "Feasible mixed gangs that are missed, on small random clusters",
        f"{missed} of {len(outcomes):,}; {outcomes.count('NeverFits')} called NeverFits",
        "1%; none",
        missed < len(outcomes) / 100 and "NeverFits" not in outcomes,
        "exhaustive search",
    )
