from gangd.cluster.job import Job
from gangd.scheduling.plugin import Key, Plugin


class Gang(Plugin):
    """Jobs short of their minimum go before jobs that have it."""

    treats_twins_alike = is_steady = True

    def job_key(self, job: Job) -> Key:
        return job.has_minimum
