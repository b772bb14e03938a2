"""What the agent's parts share. A run is one bind of one task on this machine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from gangd_schemas.checks import check_name
from gangd_schemas.events import LaunchError
from gangd_schemas.names import TASK_NAME

CANNOT_RUN = 126
STOPPED = 143
KILLED = 137


class RunKey(NamedTuple):
    """`bound_ms` tells binds apart whose `seq` a restore has made the same."""

    job: str
    task: str
    bind: int
    bound_ms: int

    @property
    def folder_name(self) -> str:
        check_name("job", self.job)
        check_name("task", self.task, TASK_NAME)
        return "+".join(map(str, self))

    @staticmethod
    def of_folder(name: str) -> "RunKey":
        job, task, bind, bound_ms = name.split("+")
        return RunKey(job, task, int(bind), int(bound_ms))


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    exit_code: int
    error: LaunchError | None = None
    detail: str | None = None
    lost: bool = False


LOST = Outcome(KILLED, lost=True)


class Launch(msgspec.Struct, frozen=True):
    """Variables rank as `defaults`, the env file, `env`, then `fixed`."""

    key: RunKey
    owner: str
    command: tuple[str, ...]
    args: tuple[str, ...]
    image: str | None
    cwd: str | None
    env_file: str | None
    defaults: dict[str, str]
    env: dict[str, str]
    fixed: dict[str, str]
    requests: dict[str, int]
    gpus: tuple[str, ...]
    host_files: dict[str, tuple[str, ...]]


class Runner(Protocol):
    """What the agent needs of the machine. All that it knows survives the agent's death."""

    runs: dict[RunKey, Outcome | None]
    """Those not yet retired. A run has an outcome once all of its processes are gone."""

    on_change: Callable[[], None]

    async def start(self, launches: Sequence[Launch]) -> None:
        """Notes each on disk before it starts, so that none can start twice."""

    def stop(self, key: RunKey) -> None: ...

    def retire(self, key: RunKey) -> None: ...

    def retired_outcome(self, key: RunKey) -> Outcome | None: ...
