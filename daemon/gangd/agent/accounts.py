"""Which Unix account a task runs under."""

import os
import pwd
from typing import NamedTuple

from gangd_schemas.errors import GangdError
from gangd_schemas.names import ADMIN

_FIRST_HUMAN_UID = 1000
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str

    @property
    def is_ours(self) -> bool:
        return self.uid == os.geteuid()

    @property
    def groups(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)

    @property
    def start_folder(self) -> str:
        return self.home if os.path.isdir(self.home) else "/"

    def variables(self) -> dict[str, str]:
        """Nothing else of the agent's environment reaches a task."""
        path = os.environ.get("PATH", _SYSTEM_PATH) if self.is_ours else _SYSTEM_PATH
        found = {"PATH": path, "HOME": self.home, "USER": self.name, "LOGNAME": self.name}
        if os.path.isdir(runtime := f"/run/user/{self.uid}"):
            found["XDG_RUNTIME_DIR"] = runtime
        return found | {"LANG": os.environ.get("LANG", "C.UTF-8")}

    def subprocess_options(self) -> dict[str, object]:
        switch = {"user": self.uid, "group": self.gid, "extra_groups": self.groups}
        return {"env": self.variables(), "cwd": "/"} | ({} if self.is_ours else switch)


def _account(entry: pwd.struct_passwd) -> Account:
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        # Containers often run under a uid that has no entry.
        return str(os.geteuid())


class Accounts:
    """Without `fallback`, every task runs as this process does."""

    def __init__(self, fallback: str | None) -> None:
        self._switches = fallback is not None
        if fallback is None:
            self.default = Account(own_name(), os.geteuid(), os.getegid(), os.path.expanduser("~"))
            return
        try:
            self.default = _account(pwd.getpwnam(fallback))
        except KeyError:
            raise GangdError(f"--run-as: there is no account {fallback!r}") from None
        if 0 in (self.default.uid, *self.default.groups):
            raise GangdError(
                f"--run-as: tasks never run as root, and {fallback} is, or is in its group"
            )

    def of(self, owner: str) -> Account:
        """`admin` is a sender and not a person; on many images, that account has sudo."""
        if self._switches and owner != ADMIN:
            try:
                entry = pwd.getpwnam(owner)
            except KeyError:
                return self.default
            if entry.pw_uid >= _FIRST_HUMAN_UID:
                return _account(entry)
        return self.default
