"""Running a task's image with Podman or Docker, under the task's account."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gangd.agent.accounts import Account
from gangd.agent.runs import Launch, RunKey
from gangd_schemas.quantities import UNIT

_RUNTIMES_OWN_CODES = (125, 126, 127)
_RUNTIMES_OWN_LINES = ("Error: ", "docker: ")
# These would change what the runtime's client does, so they go on its command line instead.
_CLIENTS_OWN = ("PATH", "HOME", "USER", "LOGNAME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
# Given the bus, Podman moves into its user's session: out of the task's limits, and dead at logout.
_NO_SESSION_BUS = {"DBUS_SESSION_BUS_ADDRESS": "unix:path=/dev/null"}


def _call(account: Account, *command: str) -> bool:
    options: Any = account.subprocess_options()
    with suppress(subprocess.TimeoutExpired, OSError):
        return not subprocess.run(
            command, capture_output=True, timeout=20, check=False, **options
        ).returncode
    return False


def find_runtime(account: Account) -> str | None:
    """Docker's client is often there without its engine. Podman has none to ask."""
    if podman := shutil.which("podman"):
        return podman
    docker = shutil.which("docker")
    return docker if docker and _call(account, docker, "info") else None


def _name(key: RunKey) -> str:
    return "gangd-" + key.folder_name.replace("+", "-")


def container_command(
    runtime: str, launch: Launch, account: Account, env: Mapping[str, str], hosts: Path | None
) -> tuple[list[str], dict[str, str]]:
    """The client's arguments and environment. Values go by environment, out of process lists."""
    command = [runtime, "run", "--rm", "--name", _name(launch.key), "--network=host", "--ipc=host"]
    own = {name: value for name, value in account.variables().items() if name in _CLIENTS_OWN}
    if os.path.basename(runtime) == "docker":
        command += [
            f"--user={account.uid}:{account.gid}",
            "--security-opt=no-new-privileges",
            "--init",
        ]
        command += [f'--gpus="device={",".join(launch.gpus)}"'] if launch.gpus else []
        if cpu := launch.requests.get("cpu"):
            command.append(f"--cpus={max(cpu, 10) / UNIT}")
        if memory := launch.requests.get("memory"):
            command.append(f"--memory={memory // UNIT}")
    else:
        # It then stays in the task's own cgroup, and does not warn that it must.
        command += ["--cgroups=disabled", "--cgroup-manager=cgroupfs", "--log-level=error"]
        own |= _NO_SESSION_BUS
        command += [f"--device=nvidia.com/gpu={device}" for device in launch.gpus]
    if not launch.gpus:
        command.append("--env=NVIDIA_VISIBLE_DEVICES=void")
    if hosts:
        command.append(f"--volume={hosts}:/etc/volcano:ro")
    if launch.cwd:
        command.append(f"--workdir={launch.cwd}")
    if launch.command:
        command.append(f"--entrypoint={launch.command[0]}")
    command += [
        f"--env={name}={env[name]}" if name in _CLIENTS_OWN else f"--env={name}" for name in env
    ]
    passed = {name: value for name, value in env.items() if name not in _CLIENTS_OWN}
    return [*command, str(launch.image), *launch.command[1:], *launch.args], passed | own


def complaint(exit_code: int, last_lines: Sequence[str]) -> str | None:
    """Why the runtime started no container. The task's own output must stay out of the log."""
    if exit_code not in _RUNTIMES_OWN_CODES:
        return None
    return next((x for x in reversed(last_lines[-3:]) if x.startswith(_RUNTIMES_OWN_LINES)), None)


def remove_container(runtime: str, account: Account, key: RunKey) -> None:
    """A container is not the child of its client, so killing that may leave it running."""
    _call(account, runtime, "kill", _name(key))
    _call(account, runtime, "rm", "--force", _name(key))
