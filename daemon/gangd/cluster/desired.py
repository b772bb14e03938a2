"""What a node should be running, and each task's place in its gang."""

from gangd.cluster.job import Bind, Group, Job
from gangd.cluster.state import Cluster
from gangd_schemas.desired import DesiredJob, DesiredRole, DesiredState, DesiredTask

# Longer host lists would not fit in one environment variable.
MOST_HOSTS_LISTED = 2_000


class _Roster:
    """Who is where in one gang. Tasks that have ended keep their place."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.local_ranks: dict[str, dict[str, int]] = {}
        hosts: dict[str, list[str]] = {}
        for task in job.tasks.values():
            if task.node:
                ranks = self.local_ranks.setdefault(task.node, {})
                ranks[task.name] = len(ranks)
                node = cluster.nodes.get(task.node)
                hosts.setdefault(task.group.role, []).append(node.address if node else task.node)
        self.master = next(iter(hosts.values()), [""])[0]
        self.node_ranks = {name: rank for rank, name in enumerate(self.local_ranks)}
        self.hosts = {
            role: tuple(found) for role, found in hosts.items() if len(found) <= MOST_HOSTS_LISTED
        }


class Describer:
    """Describes nodes as of one moment, working each gang out once."""

    def __init__(self, cluster: Cluster, epoch: str) -> None:
        self._cluster = cluster
        self._epoch = epoch
        self._rosters: dict[Job, _Roster] = {}

    def desired_state(self, name: str) -> DesiredState:
        node = self._cluster.nodes.get(name)
        by_job: dict[Job, dict[Group, list[Bind]]] = {}
        for bind in node.binds if node else ():
            by_job.setdefault(bind.job, {}).setdefault(bind.task.group, []).append(bind)
        jobs = tuple(self._desired_job(job, groups) for job, groups in by_job.items())
        return DesiredState(
            self._epoch, self._cluster.seq, jobs, node is not None, node.instance if node else None
        )

    def _desired_job(self, job: Job, groups: dict[Group, list[Bind]]) -> DesiredJob:
        roster = None
        if job.port:
            if job not in self._rosters:
                self._rosters[job] = _Roster(self._cluster, job)
            roster = self._rosters[job]
        roles = tuple(
            DesiredRole(
                dict(group.shape.requests),
                tuple(_desired_task(bind, roster) for bind in binds),
                group.spec.command,
                group.spec.args,
                group.spec.image,
                group.spec.cwd,
                group.spec.env,
                group.spec.env_file,
            )
            for group, binds in groups.items()
        )
        hosts = roster.hosts if roster else {}
        return DesiredJob(job.name, job.seq, job.owner, roles, hosts, job.spec.volcano_plugins)


def _desired_task(bind: Bind, roster: _Roster | None) -> DesiredTask:
    task = bind.task
    to_start = task.group.runs_something and not (bind.started or bind.stopping)
    env = _rank_variables(bind, roster) if to_start else {}
    return DesiredTask(
        task.name,
        task.group.role,
        bind.seq,
        bind.time_ms,
        bind.gpus,
        env,
        bind.started,
        bind.stopping,
    )


def _rank_variables(bind: Bind, roster: _Roster | None) -> dict[str, str]:
    job, task, node = bind.job, bind.task, bind.node
    # A task of an array is a gang of one.
    rank, size, local_rank, local_size, node_rank, nodes, master = 0, 1, 0, 1, 0, 1, node.address
    if roster:
        here = roster.local_ranks[node.name]
        rank, size, master = task.rank, len(job.tasks), roster.master
        local_rank, local_size = here[task.name], len(here)
        node_rank, nodes = roster.node_ranks[node.name], len(roster.node_ranks)
    values: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": nodes,
        "NODE_RANK": node_rank,
        "MASTER_ADDR": master,
        "MASTER_PORT": bind.port,
        # To torchrun each task is a node, which starts one worker for each of its GPUs.
        "PET_NNODES": size,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": max(1, len(bind.gpus)),
        "PET_MASTER_ADDR": master,
        "PET_MASTER_PORT": bind.port,
        "GANGD_INDEX": task.index,
        "GANGD_RETRY": task.retries if job.spec.array else job.retries,
    }
    if job.spec.array:
        indexes = task.group.spec.indexes
        values["GANGD_ARRAY_INDEX"] = indexes[task.offset] if indexes else task.index
    return {name: str(value) for name, value in values.items()}
