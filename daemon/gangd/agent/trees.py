"""Finding processes in /proc, at a cost that grows with one task's tree and not the machine's."""

import os
from contextlib import suppress
from typing import NamedTuple


class Stat(NamedTuple):
    """Unlike a pid alone, a pid with its start time is never used again."""

    pid: int
    started: int
    has_ended: bool

    @staticmethod
    def parse(line: bytes) -> "Stat":
        fields = line.rpartition(b")")[2].split()
        # A first thread that has left before the others looks like a zombie.
        has_ended = fields[0] in b"ZX" and int(fields[17]) <= 1
        return Stat(int(line.partition(b" ")[0]), int(fields[19]), has_ended)


def _read(path: str) -> bytes:
    with suppress(FileNotFoundError, ProcessLookupError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def running(pid: int) -> Stat | None:
    line = _read(f"/proc/{pid}/stat")
    return stat if line and not (stat := Stat.parse(line)).has_ended else None


def descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        with suppress(FileNotFoundError, ProcessLookupError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                found += map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
    return list(dict.fromkeys(found[1:]))


def session(leader: int) -> list[int]:
    """For a tree whose wrapper was killed: this scans every process."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.getsid(int(name)) == leader:
                found.append(int(name))
    return found
