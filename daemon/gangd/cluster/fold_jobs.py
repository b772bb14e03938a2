"""The fold for a job as a whole, from submission until it is forgotten."""

from collections.abc import Iterable

from gangd.cluster.job import NO_GATES, PENDING, Group, Job
from gangd.cluster.shape import tally
from gangd.cluster.state import Cluster
from gangd_schemas import events, records
from gangd_schemas.quantities import parse_duration_ms
from gangd_schemas.records import ENDED_PHASES, Phase, Reason

_OUTCOMES_KEPT = 20_000
_NOT_YET_IN_LINE = frozenset({Reason.GATED, Reason.NOT_ENOUGH_TASKS, Reason.DEPENDENCY})


def touch(cluster: Cluster, name: str) -> Job:
    job = cluster.jobs[name]
    cluster.jobs_to_review[job] = None
    return job


def _touch_held(cluster: Cluster, name: str) -> Job:
    """Time spent gated or short of tasks is not time spent in line."""
    job = touch(cluster, name)
    if job.condition and job.condition.reason in _NOT_YET_IN_LINE:
        job.waiting_since_ms = cluster.time_ms
    return job


def outcome_of(cluster: Cluster, name: str) -> Phase | None:
    """How a job in memory, or lately forgotten, ended."""
    job = cluster.jobs.get(name)
    if job is None:
        return cluster.outcomes.get(name)
    return job.condition.phase if job.condition and job.ended_ms is not None else None


def job_submitted(cluster: Cluster, event: events.JobSubmitted) -> None:
    if earlier := cluster.jobs.get(event.name):
        cluster.forget(earlier)
    cluster.outcomes.pop(event.name, None)
    queue = cluster.queues[event.queue]
    queue_gates = NO_GATES
    for level in queue.path:
        if level.spec.gates:
            queue_gates = queue_gates.union(level.spec.gates)
    job = cluster.jobs[event.name] = Job(event, queue, queue_gates)
    for name in dict.fromkeys(event.after):
        outcome = outcome_of(cluster, name)
        if outcome is None:
            job.waits_for += (name,)
            cluster.dependents.setdefault(name, {})[job] = None
        else:
            _settle_dependency(job, name, outcome)
    _count_tasks(cluster, job.groups)
    cluster.jobs_to_review[job] = None


def tasks_added(cluster: Cluster, event: events.TasksAdded) -> None:
    job = _touch_held(cluster, event.job)
    job.add_roles(event.tasks)
    _count_tasks(cluster, job.groups[-len(event.tasks) :])


def _count_tasks(cluster: Cluster, groups: Iterable[Group]) -> None:
    for group in groups:
        cluster.task_count += len(group.tasks)
        if group.shape.gpu and group.tasks:
            cluster.workload.add(group.shape, len(group.tasks))


def gate_removed(cluster: Cluster, event: events.GateRemoved) -> None:
    job = _touch_held(cluster, event.job)
    lifted: dict[frozenset[str], frozenset[str]] = {}
    # From the last, so that each freed task goes on the end of its group's list.
    for name in reversed(event.tasks or job.tasks):
        task = job.tasks[name]
        if event.gate in task.gates:
            task.gates = lifted.setdefault(task.gates, task.gates - {event.gate})
            job.set_state(task, PENDING)


def job_updated(cluster: Cluster, event: events.JobUpdated) -> None:
    job = touch(cluster, event.job)
    if event.priority is not None:
        if job.binds:
            tally(job.queue.running_priorities, job.priority, -1)
            tally(job.queue.running_priorities, event.priority, 1)
        job.priority = event.priority
    if event.time_limit is not None:
        job.time_limit_ms = parse_duration_ms(event.time_limit)
        if job.binds:
            cluster.time_limited[job] = None


def job_cancelled(cluster: Cluster, event: events.JobCancelled) -> None:
    touch(cluster, event.job).cancelled = True


def job_first_in_line(cluster: Cluster, record: records.JobFirstInLine) -> None:
    cluster.jobs[record.job].first_in_line_ms = record.time_ms


def role_released(cluster: Cluster, record: records.RoleReleased) -> None:
    for group in touch(cluster, record.job).groups:
        group.released |= group.role == record.role


def condition_set(cluster: Cluster, record: records.Condition) -> None:
    job = cluster.jobs[record.job]
    job.condition = record
    if record.phase not in ENDED_PHASES:
        return
    job.ended_ms = record.time_ms
    cluster.jobs_to_review[job] = None
    cluster.withdraw_promise(job)
    cluster.note_if_gone(job)
    for name in job.waits_for:
        del cluster.dependents[name][job]
    job.waits_for = ()
    for dependent in cluster.dependents.pop(job.name, ()):
        dependent.waits_for = tuple(name for name in dependent.waits_for if name != job.name)
        _settle_dependency(dependent, job.name, record.phase)
        _touch_held(cluster, dependent.name)


def _settle_dependency(job: Job, name: str, outcome: Phase) -> None:
    if outcome is not Phase.COMPLETED and job.unmet_dependency is None:
        job.unmet_dependency = f"{name}, which is {outcome}"


def jobs_forgotten(cluster: Cluster, record: records.JobsForgotten) -> None:
    for name in record.jobs:
        if outcome := outcome_of(cluster, name):
            cluster.outcomes[name] = outcome
        job = cluster.jobs[name]
        cluster.forget(job)
        cluster.jobs_to_review.pop(job, None)
    if len(cluster.outcomes) > _OUTCOMES_KEPT:
        cluster.outcomes = dict(list(cluster.outcomes.items())[-_OUTCOMES_KEPT // 2 :])
