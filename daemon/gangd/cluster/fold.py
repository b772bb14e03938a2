"""How each record changes the cluster. Records are facts: nothing here can refuse one."""

from collections.abc import Callable
from typing import Any

from gangd.cluster import fold_jobs, fold_tasks
from gangd.cluster.node import Contact, Node
from gangd.cluster.queue import Queue
from gangd.cluster.shape import add
from gangd.cluster.state import Cluster
from gangd.cluster.usage import Usage
from gangd_schemas import events, records
from gangd_schemas.base import Record
from gangd_schemas.names import ADMIN

_DEPARTED_KEPT = 10_000


def apply(cluster: Cluster, record: Record) -> None:
    cluster.seq, cluster.time_ms = record.seq, record.time_ms
    if isinstance(record, records.Published):
        cluster.last_published = record.seq
    if handler := _HANDLERS.get(type(record)):
        handler(cluster, record)


def _node_joined(cluster: Cluster, event: events.NodeJoined) -> None:
    node = cluster.nodes.get(event.name)
    if node:
        cluster.count_capacity(node, -1)
    else:
        node = cluster.departed.pop(event.name, None) or Node(event.name)
        cluster.nodes[event.name] = node
    if event.sender == ADMIN:
        node.configured = event
    else:
        node.reported = event
    node.merge_settings()
    if event.sender != ADMIN or node.lease_ms is None:
        node.contact = Contact.HEARD
    cluster.count_capacity(node, 1)
    cluster.nodes_to_tell[node.name] = None
    note_displaced(cluster, node)


def _node_left(cluster: Cluster, event: events.NodeLeft) -> None:
    node = cluster.nodes.pop(event.name)
    fold_tasks.lose_node(cluster, node)
    cluster.count_capacity(node, -1)
    if event.sender != ADMIN and (node.configured or node.cordoned):
        cluster.departed[node.name] = node
        if len(cluster.departed) > _DEPARTED_KEPT:
            del cluster.departed[next(iter(cluster.departed))]


def _node_cordoned(cluster: Cluster, event: events.NodeCordoned | events.NodeUncordoned) -> None:
    node = cluster.nodes[event.name]
    node.cordoned = isinstance(event, events.NodeCordoned)
    node.draining = isinstance(event, events.NodeCordoned) and (event.drain or node.draining)
    cluster.layout_version += 1
    note_displaced(cluster, node)


def note_displaced(cluster: Cluster, node: Node) -> None:
    for bind in node.binds:
        if not bind.stopping and node.expels(bind):
            bind.job.displaced = True
            cluster.jobs_to_review[bind.job] = None


_CONTACTS: dict[type[Record], Contact] = {
    records.NodeSilent: Contact.SILENT,
    records.NodeLost: Contact.LOST,
    records.NodeReturned: Contact.HEARD,
}


def _contact_changed(
    cluster: Cluster, record: records.NodeSilent | records.NodeLost | records.NodeReturned
) -> None:
    node = cluster.nodes[record.name]
    cluster.count_capacity(node, -1)
    node.contact = _CONTACTS[type(record)]
    cluster.count_capacity(node, 1)
    if node.contact is Contact.LOST:
        fold_tasks.lose_node(cluster, node)
    for bind in node.binds:
        cluster.set_releasing(bind, bind.stopping and node.contact is Contact.HEARD)


def _queue_configured(cluster: Cluster, event: events.QueueConfigured) -> None:
    queue = cluster.queues.get(event.name) or cluster.queues.setdefault(event.name, Queue(event))
    queue.configure(event)
    above = cluster.queues[event.parent].path if event.parent else ()
    if above != queue.path[1:]:
        move_queue(queue, above)
    cluster.layout_version += 1


def move_queue(queue: Queue, above: tuple[Queue, ...]) -> None:
    before = queue.path[1:]
    for ancestors, sign in ((before, -1), (above, 1)):
        for ancestor in ancestors:
            add(ancestor.allocated, queue.allocated.items(), sign)
            add(ancestor.releasing, queue.releasing.items(), sign)
            add(ancestor.promised, queue.promised.items(), sign)
    if before:
        before[0].children.remove(queue)
    if above:
        above[0].children.append(queue)
        above[0].children.sort(key=lambda child: child.name)
    for member in queue.subtree():
        member.path = member.path[: len(member.path) - len(before)] + above


def _config_loaded(cluster: Cluster, record: records.ConfigLoaded) -> None:
    cluster.loaded = record
    if not record.usage_half_life_ms:
        cluster.usage = Usage()
    elif cluster.usage.half_life_ms:
        cluster.usage.half_life_ms = record.usage_half_life_ms
    else:
        cluster.usage = Usage(record.usage_half_life_ms)
        for job in cluster.jobs.values():
            if held := tuple(sorted(job.allocated.items())):
                cluster.usage.charge(job.queue.name, job.owner, held, 1, record.time_ms)


_HANDLERS: dict[type[Record], Callable[[Cluster, Any], None]] = {
    events.NodeJoined: _node_joined,
    events.NodeLeft: _node_left,
    events.NodeCordoned: _node_cordoned,
    events.NodeUncordoned: _node_cordoned,
    events.QueueConfigured: _queue_configured,
    events.JobSubmitted: fold_jobs.job_submitted,
    events.TasksAdded: fold_jobs.tasks_added,
    events.GateRemoved: fold_jobs.gate_removed,
    events.JobUpdated: fold_jobs.job_updated,
    events.JobCancelled: fold_jobs.job_cancelled,
    events.TaskStarted: fold_tasks.task_started,
    events.TaskFinished: fold_tasks.task_finished,
    records.ConfigLoaded: _config_loaded,
    records.NodeSilent: _contact_changed,
    records.NodeLost: _contact_changed,
    records.NodeReturned: _contact_changed,
    records.JobBound: fold_tasks.job_bound,
    records.JobEvicted: fold_tasks.job_evicted,
    records.JobPromised: fold_tasks.job_promised,
    records.PromiseEnded: fold_tasks.promise_ended,
    records.JobRequeued: fold_tasks.job_requeued,
    records.Condition: fold_jobs.condition_set,
    records.JobFirstInLine: fold_jobs.job_first_in_line,
    records.RoleReleased: fold_jobs.role_released,
    records.JobsForgotten: fold_jobs.jobs_forgotten,
}
