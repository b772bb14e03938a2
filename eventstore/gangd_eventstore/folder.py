"""The data folder: owner-only, and written by one process at a time."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gangd_schemas.errors import GangdError

LOG_FILE = "log.sqlite"


def make_private(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & stat.S_ISVTX:
            raise GangdError(f"{folder} is shared by all users; name a folder inside it")
        folder.chmod(0o700)
    except OSError as error:
        raise GangdError(f"cannot use {folder} as a data folder: {error.strerror}") from None


def write_private(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, and never let it be readable by others meanwhile."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, holder: str = "daemon") -> Iterator[None]:
    """The kernel drops the lock with its process, so a crash leaves nothing to clean up."""
    make_private(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GangdError(f"the data folder {folder} is in use by another {holder}") from None
        yield
    finally:
        os.close(descriptor)


def is_locked(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
