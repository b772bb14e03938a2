"""Backups, restores, and moving old records to an archive."""

import gzip
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from gangd_eventstore.folder import LOG_FILE, locked, make_private, sync_folder
from gangd_eventstore.reader import LogReader
from gangd_eventstore.schema import DamagedLogError, explained, prepare
from gangd_eventstore.writer import Batch
from gangd_schemas.errors import GangdError

ARCHIVE_FOLDER = "archive"
RECEIPT_KEPT_MS = 7 * 86_400_000


def back_up(folder: Path, target: Path) -> int:
    """Copy a log, running or not, to a new data folder. Returns the last `seq` in the copy."""
    if (target / LOG_FILE).exists():
        raise GangdError(f"{target} already holds a log; name a new folder")
    with LogReader(folder) as source, locked(target):
        draft = target / f".{LOG_FILE}.new"
        draft.unlink(missing_ok=True)
        os.close(os.open(draft, os.O_CREAT, 0o600))
        try:
            with explained(draft), closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                source.connection.backup(copy)
                copy.execute("PRAGMA journal_mode = DELETE")
                copy.execute("REPLACE INTO meta VALUES ('is_backup', 1)")
            if (folder / ARCHIVE_FOLDER).is_dir():
                shutil.copytree(
                    folder / ARCHIVE_FOLDER, target / ARCHIVE_FOLDER, dirs_exist_ok=True
                )
                os.sync()
            draft.replace(target / LOG_FILE)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(target)
        try:
            with LogReader(target) as made:
                made.check()
                return made.last_seq
        except DamagedLogError:
            (target / LOG_FILE).unlink()
            raise DamagedLogError(source.path, "a copy of it fails its check") from None


def restore(backup: Path, folder: Path) -> int:
    last_seq = back_up(backup, folder)
    with locked(folder):
        prepare(folder)
    return last_seq


def compact(folder: Path, snapshot: tuple[int, str, bytes], now_ms: int) -> Path:
    """Archive the records up to a snapshot. The caller holds the folder's lock."""
    through = snapshot[0]
    make_private(folder / ARCHIVE_FOLDER)
    with LogReader(folder) as reader:
        first = reader.first_seq
        archive = folder / ARCHIVE_FOLDER / f"{first:012}.jsonl.gz"
        descriptor = os.open(archive, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(descriptor, "wb") as file:
            with gzip.open(file, "wb", compresslevel=3) as packed:
                packed.writelines(body + b"\n" for body in reader.bodies(first - 1, through))
            file.flush()
            os.fsync(descriptor)
    sync_folder(archive.parent)
    path = folder / LOG_FILE
    with explained(path), closing(sqlite3.connect(path)) as connection:
        connection.execute("DELETE FROM records WHERE seq <= ?", (through,))
        connection.execute("DELETE FROM snapshots WHERE seq < ?", (through,))
        connection.execute("DELETE FROM receipts WHERE time_ms < ?", (now_ms - RECEIPT_KEPT_MS,))
        for sql, values in Batch(snapshot=snapshot, meta={"first_seq": through + 1}).statements():
            connection.execute(sql, values)
        connection.commit()
        connection.execute("VACUUM")
    return archive


def archived_bodies(folder: Path, first_kept: int) -> Iterator[bytes]:
    """The records before `first_kept`. Leaves out the archive of a compaction cut short."""
    seq = 0
    for archive in sorted((folder / ARCHIVE_FOLDER).glob("*.jsonl.gz")):
        if seq + 1 < first_kept and archive.name.startswith(f"{seq + 1:012}."):
            with gzip.open(archive) as packed:
                for line in packed:
                    seq += 1
                    yield line
    if seq + 1 != first_kept:
        raise GangdError(
            f"no snapshot in {folder} can be used, and {ARCHIVE_FOLDER}/ lacks the records "
            f"from seq {seq + 1}; put the archives back"
        )
