from gangd.scheduling.cycle import Cycle
from gangd.scheduling.plugin import Outcome
from gangd_schemas.records import Phase


def enqueue(cycle: Cycle) -> None:
    """Admit each job whose queue is open, whose limits allow it, and which could ever fit."""
    tried = []
    for cohort in cycle.backlog.sleepers.awake:
        job = cohort.jobs[0]
        if not cohort.is_surplus:
            refused = cycle.refusal(job) is not None
            if refused or job.condition is None or job.condition.phase is not Phase.INQUEUE:
                tried.append((job.seq, job, Outcome.REFUSED if refused else Outcome.ADMITTED))
    for _, job, outcome in sorted(tried):
        cycle.tell_tried(job, outcome)
