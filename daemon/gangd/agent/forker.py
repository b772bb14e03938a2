"""A tiny process that starts each task's wrapper. It ends when its standard input closes.

Becoming a subreaper and dropping privileges must come between fork and exec, and forking the whole
agent for that costs several times what the task's shell does. So this runs under `python -I -S`
and imports next to nothing.
"""

import ctypes
import marshal
import os
import signal
import sys

Ids = tuple[int, int, list[int]]
"""A uid, a gid, and further groups."""

_PR_SET_CHILD_SUBREAPER = 36
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def _append(path: str, data: bytes) -> None:
    descriptor = os.open(path, _APPEND, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


class _Forker:
    def __init__(self) -> None:
        self._prctl = ctypes.CDLL(None).prctl
        self._boot_id = _read("/proc/sys/kernel/random/boot_id")

    def start(
        self,
        streams: tuple[str, str, str],
        identity: str,
        cgroup: str | None,
        ids: Ids | None,
        command: list[str],
        env: dict[str, str],
    ) -> None:
        descriptors: list[int] = []
        try:
            for path, flags in zip(streams, (os.O_RDWR, _APPEND, _APPEND), strict=True):
                descriptors.append(os.open(path, flags, 0o600))
            # Written before the fork, so that a full disk refuses the start.
            _append(identity, self._boot_id)
            if not (pid := os.fork()):
                self._become(descriptors, cgroup, ids, command, env)
            self._note(identity, pid)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _note(self, identity: str, pid: int) -> None:
        try:
            stat = _read(f"/proc/{pid}/stat")
        except (FileNotFoundError, ProcessLookupError):
            return
        _append(identity, stat)

    def _become(
        self,
        descriptors: list[int],
        cgroup: str | None,
        ids: Ids | None,
        command: list[str],
        env: dict[str, str],
    ) -> None:
        """The job's environment, folder and command take effect only with the final `exec`."""
        try:
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
            os.setsid()
            if cgroup:
                _append(cgroup, b"0")
            self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            if ids:
                uid, gid, groups = ids
                os.setgroups(groups)
                os.setgid(gid)
                os.setuid(uid)
                os.umask(0o022)
            os.execve(command[0], command, env)
        except (OSError, ValueError) as error:
            os.write(2, f"error cannot start\ndetail {error}\n".encode())
        finally:
            os._exit(126)


def main() -> None:
    # Whatever is ignored here would be ignored by every task.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, _reap)
    forker, problem = _Forker(), ""
    while True:
        os.write(1, marshal.dumps(problem))
        try:
            request, problem = marshal.load(sys.stdin.buffer), ""
        except EOFError:
            return
        try:
            forker.start(*request)
        except OSError as error:
            problem = str(error)


def _reap(*_: object) -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return


if __name__ == "__main__":
    main()
