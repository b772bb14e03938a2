"""Asking the forker to start a wrapper."""

import marshal
import subprocess
import sys
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from gangd.agent.accounts import Account
from gangd.agent.store import RunFolder

_FILES = files("gangd.agent")


class Forking:
    def __init__(self) -> None:
        lines = _FILES.joinpath("wrapper.sh").read_text().splitlines()
        self._script = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        self._forker = self._new_forker()

    def _new_forker(self) -> subprocess.Popen[bytes]:
        forker = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", str(_FILES.joinpath("forker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        assert forker.stdout
        try:
            marshal.load(forker.stdout)
        except EOFError:
            raise OSError(f"the forker exited with code {forker.wait()}") from None
        return forker

    def start(
        self,
        folder: RunFolder,
        account: Account,
        cgroup: Path | None,
        arguments: list[str],
        env: dict[str, str],
    ) -> None:
        """Raises OSError if nothing was started."""
        if self._forker.poll() is not None:
            self._forker = self._new_forker()
        request = (
            (str(folder.alive), str(folder.output), str(folder.status)),
            str(folder.identity),
            str(cgroup) if cgroup else None,
            None if account.is_ours else (account.uid, account.gid, account.groups),
            # By environment, or the whole script would fill every process list.
            ["/bin/sh", "-c", 'eval "$GANGD_WRAPPER"', "gangd-task", *arguments],
            env | {"GANGD_WRAPPER": self._script},
        )
        assert self._forker.stdin and self._forker.stdout
        # If the forker dies meanwhile, the run's folder tells whether it started.
        with suppress(BrokenPipeError, EOFError):
            self._forker.stdin.write(marshal.dumps(request))
            self._forker.stdin.flush()
            if problem := marshal.load(self._forker.stdout):
                raise OSError(problem)
