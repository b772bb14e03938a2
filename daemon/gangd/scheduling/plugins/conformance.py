from gangd.cluster.job import Bind, Job
from gangd.scheduling.plugin import Plugin


class Conformance(Plugin):
    """Spares the jobs that are marked not preemptible."""

    treats_twins_alike = True

    def victims(self, claimant: Job, victim: Job, binds: list[Bind]) -> list[Bind]:
        return binds if victim.spec.preemptible else []
