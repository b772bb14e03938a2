"""The fold for one run of a job: binds, promises, evictions, ends and restarts."""

from collections.abc import Collection, Iterable

from gangd.cluster.fold_jobs import touch
from gangd.cluster.job import BOUND, FAILED, PENDING, SUCCEEDED, Bind, Incident, Job, Task
from gangd.cluster.node import Contact, Node
from gangd.cluster.state import Cluster
from gangd_schemas import events, records
from gangd_schemas.records import Placement, Reason

# Below Linux's range of ephemeral ports, so that no outgoing connection takes one.
_GANG_PORTS, _SINGLE_PORTS = range(20_000, 30_000), range(30_000, 32_000)
_CLAIM_UNDONE_WITHIN_MS = 600_000
_INTERRUPTIONS = frozenset({Reason.PREEMPTED, Reason.RECLAIMED, Reason.DRAINED})


def _binds(cluster: Cluster, job: Job, placements: Iterable[Placement], seq: int) -> list[Bind]:
    tasks, nodes, now_ms = job.tasks, cluster.nodes, cluster.time_ms
    return [Bind(job, tasks[p.task], nodes[p.node], p.gpus, seq, now_ms) for p in placements]


def job_bound(cluster: Cluster, record: records.JobBound) -> None:
    bind_tasks(cluster, cluster.jobs[record.job], record.binds, record.seq)


def bind_tasks(cluster: Cluster, job: Job, placements: Iterable[Placement], seq: int) -> None:
    """Folding a record's placements in several calls gives the same state as in one."""
    cluster.jobs_to_review[job] = None
    binds = _binds(cluster, job, placements, seq)
    if job.promise:
        cluster.withdraw_promise(job, [bind.task.name for bind in binds])
    if job.started_ms is None:
        job.started_ms = cluster.time_ms
    job.first_in_line_ms = None
    job.queue.last_bind = max(job.queue.last_bind, seq)
    for bind in binds:
        bind.task.node = bind.node.name
        job.set_state(bind.task, BOUND)
    if job.runs_alone:
        for bind in binds:
            if bind.task.group.runs_something:
                bind.port = _free_port(_SINGLE_PORTS, seq, bind.node.ports)
            cluster.take([bind])
        return
    if not job.port and any(group.runs_something for group in job.groups):
        job.port = _free_port(_GANG_PORTS, seq, cluster.gang_ports)
    for bind in binds:
        bind.port = job.port
    cluster.take(binds)


def _free_port(ports: range, seq: int, taken: Collection[int]) -> int:
    """Starts from a different port for each record, as the last run's may linger in TIME_WAIT."""
    while len(taken) < len(ports) and ports[seq % len(ports)] in taken:
        seq += 1
    return ports[seq % len(ports)]


def job_promised(cluster: Cluster, record: records.JobPromised) -> None:
    job = cluster.jobs[record.job]
    job.promise_until_ms = record.until_ms
    promise_tasks(cluster, job, record.binds, record.seq)


def promise_tasks(cluster: Cluster, job: Job, placements: Iterable[Placement], seq: int) -> None:
    cluster.jobs_to_review[job] = None
    for bind in _binds(cluster, job, placements, seq):
        cluster.promise(bind)


def promise_ended(cluster: Cluster, record: records.PromiseEnded) -> None:
    job = touch(cluster, record.job)
    if record.expired:
        nodes = {bind.node: None for bind in job.promise.values()}
        for bind in [*(bind for node in nodes for bind in node.releasing), *job.binds.values()]:
            cluster.set_releasing(bind, False)
    cluster.withdraw_promise(job)


def job_evicted(cluster: Cluster, record: records.JobEvicted) -> None:
    job = touch(cluster, record.job)
    cluster.withdraw_promise(job)
    if record.claimant:
        cluster.jobs[record.claimant].claimed_ms = record.time_ms
        if (
            job.claimed_ms is not None
            and record.time_ms - job.claimed_ms <= _CLAIM_UNDONE_WITHIN_MS
        ):
            job.undone_claims += 1
            job.claimed_ms, job.claim_undone_ms = None, record.time_ms
    for name in reversed(record.tasks):
        bind = job.binds[name]
        bind.stopping = True
        job.set_state(bind.task, PENDING)
        cluster.set_releasing(bind, bind.node.contact is Contact.HEARD)
        cluster.nodes_to_tell[bind.node.name] = None
        if record.reason in _INTERRUPTIONS:
            _interrupt(cluster, job, bind.task, record.reason)
        elif record.reason is Reason.TIME_LIMIT and job.spec.array:
            job.set_state(bind.task, FAILED)
            overrun = Incident("PodFailed", "Continue", name, record.time_ms, error="time limit")
            job.first_failure = job.first_failure or overrun


def _interrupt(cluster: Cluster, job: Job, task: Task, reason: Reason) -> None:
    job.interruption = reason
    action = job.policy_for(task.group, "PodEvicted")
    if action is None or action in ("Continue", "RestartPod"):
        return
    if all((known.event, known.action) != ("PodEvicted", action) for known in job.incidents):
        job.incidents.append(Incident("PodEvicted", action, task.name, cluster.time_ms))


def lose_node(cluster: Cluster, node: Node) -> None:
    for bind in reversed(list(node.binds)):
        _lose(cluster, bind)
    for job in {bind.job: None for bind in node.promised}:
        cluster.withdraw_promise(job)
        cluster.jobs_to_review[job] = None


def _lose(cluster: Cluster, bind: Bind) -> None:
    job = touch(cluster, bind.job.name)
    cluster.release(bind)
    job.set_state(bind.task, bind.task.state if bind.stopping else PENDING)
    if job.started_ms is not None:
        job.lost_ms = cluster.time_ms
        _interrupt(cluster, job, bind.task, Reason.NODE_LOST)


def task_started(cluster: Cluster, event: events.TaskStarted) -> None:
    job = cluster.jobs[event.job]
    job.binds[event.task].started = True
    if not all(group.released for group in job.groups):
        cluster.jobs_to_review[job] = None


def task_finished(cluster: Cluster, event: events.TaskFinished) -> None:
    job = touch(cluster, event.job)
    bind = job.binds[event.task]
    task = bind.task
    if event.lost:
        _lose(cluster, bind)
        return
    cluster.release(bind)
    if bind.stopping:
        job.set_state(task, task.state)
    elif event.exit_code == 0:
        job.set_state(task, SUCCEEDED)
        _note_role_completed(job, task, event.time_ms)
    else:
        job.set_state(task, FAILED)
        _note_failure(job, task, event)


def _note_role_completed(job: Job, task: Task, time_ms: int) -> None:
    group = task.group
    if group.counts[SUCCEEDED] < len(group.tasks):
        return
    action = job.policy_for(group, "TaskCompleted")
    if action is None or action == "Continue":
        return
    if all(member.state is SUCCEEDED for member in job.tasks_of(group.role)):
        job.incidents.append(Incident("TaskCompleted", action, task.name, time_ms))


def _note_failure(job: Job, task: Task, event: events.TaskFinished) -> None:
    action = job.policy_for(task.group, "PodFailed", event.exit_code) or task.group.spec.on_failure
    if job.spec.array:
        action = "RestartPod" if task.retries < job.spec.max_retries else "Continue"
    failure = Incident("PodFailed", action, task.name, event.time_ms, event.exit_code, event.error)
    if action == "Continue":
        job.first_failure = job.first_failure or failure
    # One failure that stops the run is enough; a gang of 100,000 need not list them all.
    stops_run = job.incidents and job.incidents[-1].action == action == "RestartJob"
    if not stops_run and (action != "Continue" or not job.is_whole()):
        job.incidents.append(failure)


def job_requeued(cluster: Cluster, record: records.JobRequeued) -> None:
    job = touch(cluster, record.job)
    job.retries += record.retry
    if record.tasks is None:
        _start_over(cluster, job)
        return
    for name in reversed(record.tasks):
        task = job.tasks[name]
        task.retries += record.retry
        job.set_state(task, PENDING)
    requeued = set(record.tasks)
    job.incidents = [known for known in job.incidents if known.task not in requeued]


def _start_over(cluster: Cluster, job: Job) -> None:
    cluster.withdraw_promise(job)
    for group in job.groups:
        for task in group.tasks:
            task.state, task.node = PENDING, ""
        group.recount()
        group.released = not group.spec.depends_on
    job.counts = [len(job.tasks), 0, 0, 0]
    job.started_ms = job.lost_ms = job.first_failure = job.interruption = None
    job.incidents, job.port = [], 0
    job.waiting_since_ms = cluster.time_ms
