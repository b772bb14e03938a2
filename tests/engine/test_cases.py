"""Scenarios with their right outcomes. Each key of `expect` maps job names to a value."""

import json
from collections import Counter
from pathlib import Path

import pytest
import yaml

from gangd.history.timeline import Timeline
from gangd.simulation.scenario import read_scenario
from gangd.simulation.simulator import Simulator
from gangd_schemas.records import Condition
from tests.support.lab import policy

CASES = [
    case
    for path in sorted(Path(__file__).with_name("cases").glob("*.yaml"))
    for case in yaml.safe_load(path.read_text())
]


def outcome_of(job):
    conditions = [record for record in job.history if isinstance(record, Condition)]
    return {
        "running": len(job.live),
        "evicted": job.evicted,
        "nodes": Counter(span.node for span in job.live.values()),
        "roles": Counter(task.rpartition("-")[0] for task in job.live),
        "starts": job.spans[0].start_ms / 1000 if job.spans else None,
        "records": len(conditions),
        **{
            key: getattr(conditions[-1], key) for key in ("phase", "condition", "reason", "message")
        },
    }


@pytest.mark.parametrize("case", CASES, ids=[case["about"] for case in CASES])
def test_case(case, tmp_path):
    path = tmp_path / "case.json"
    path.write_text(json.dumps({"until": 60} | case))
    scenario = read_scenario(path, print)
    simulator = Simulator(policy(scenario.config), scenario.arrivals)
    timeline = Timeline(detailed=True).follow(simulator.cluster, simulator.run(scenario.until_ms))
    seen = {job.spec.name: outcome_of(job) for job in timeline.jobs}

    evictions = dict.fromkeys(seen, 0) | case["expect"].get("evicted", {})
    for key, by_job in (case["expect"] | {"evicted": evictions}).items():
        for name, wanted in by_job.items():
            if key == "starts_by":
                assert seen[name]["starts"] <= wanted
            elif key == "message":
                assert wanted in seen[name]["message"]
            else:
                assert seen[name][key] == wanted, f"{name}: {key}"
