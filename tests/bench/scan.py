"""The baseline: for each task, plain NumPy filters and scores all nodes, and takes the argmin."""

import numpy as np

from gangd_schemas.events import NodeJoined
from gangd_schemas.quantities import parse_amounts
from tests.bench.workloads import best_of

_RESOURCES = ("cpu", "memory", "gpu")


def _vector(resources):
    amounts = parse_amounts(resources)
    return np.array([amounts.get(name, 0) for name in _RESOURCES])


def scan_seconds(events, runs=3):
    """Of the placements alone. A resource is a row, which NumPy scans fastest."""
    joined = [event for event in events if isinstance(event, NodeJoined)]
    capacity = np.column_stack([_vector(node.resources) for node in joined])
    inverse = 1 / np.maximum(capacity, 1)
    roles = [role for event in events for role in getattr(event, "tasks", ())]
    tasks = [task for role in roles for task in [_vector(role.requests)[:, None]] * role.replicas]

    def place(free):
        for request in tasks:
            left = free - request
            scores = np.where((left >= 0).all(axis=0), (left * inverse).sum(axis=0), np.inf)
            best = scores.argmin()
            if scores[best] < np.inf:
                free[:, best] = left[:, best]

    return best_of(runs, capacity.copy, place)[0]
