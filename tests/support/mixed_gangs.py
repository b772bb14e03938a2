"""Gangs of several shapes that only just fit a small cluster, if they do."""

from tests.support.exhaustive import Machine, fits
from tests.support.lab import Lab, role


def mixed_gang_outcome(rng):
    """The reason in its condition; None if exhaustive search finds no placement either."""
    lab = Lab()
    for n in range(rng.randint(2, 5)):
        resources = {
            "cpu": rng.randint(4, 12),
            "memory": rng.randint(4, 12),
            "gpu": rng.randint(0, 3),
        }
        lab.accept(
            "node.joined", name=f"n{n}", resources=resources, labels={"rack": rng.choice("xy")}
        )
    roles = []
    for name in "abcd"[: rng.randint(2, 4)]:
        selector = {"node_selector": {"rack": rng.choice("xy")}} if rng.random() < 0.15 else {}
        requests = {"cpu": rng.randint(1, 6), "memory": rng.randint(1, 6)}
        gpu = rng.choice([0, 0, 0, 0.3, 0.4, 0.6, 1])
        roles.append(role(rng.randint(1, 3), {"role": name, **selector}, gpu=gpu, **requests))
    lab.accept("job.submitted", name="mixed", tasks=roles)
    machines = [Machine(node) for node in lab.cluster.nodes.values()]
    if not fits(lab.cluster.jobs["mixed"], machines):
        return None
    lab.settle()
    return lab.condition("mixed").reason
