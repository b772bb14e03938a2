"""The daemon's disk and clocks, and the machines that run tasks."""

import asyncio
import sqlite3

from gangd.agent.runs import LOST, STOPPED, Outcome
from gangd_eventstore.folder import LOG_FILE

_COMMIT_S = 0.004


class Clocks:
    """Stands in for the `time` module."""

    CLOCK_BOOTTIME = CLOCK_MONOTONIC = 0

    def __init__(self):
        self.wall_ahead_s = 1_800_000_000.0

    def clock_gettime_ns(self, _):
        return int(asyncio.get_running_loop().time() * 1e9)

    def time_ns(self):
        return self.clock_gettime_ns(0) + int(self.wall_ahead_s * 1e9)

    def thread_time(self):
        return 0.0


class Disk:
    """The real SQLite file. A crash closes its connection, which drops an open transaction."""

    def __init__(self, folder):
        self.folder = folder
        self.is_full = False
        self.on_commit = lambda connection: None

    def connect(self, process):
        return _Connection(self, process)


class _Connection:
    def __init__(self, disk, process):
        self._disk, self._process = disk, process
        self._sqlite = sqlite3.connect(disk.folder / LOG_FILE, isolation_level=None)
        self._sqlite.execute("PRAGMA synchronous = OFF")
        process.on_crash.append(self._sqlite.close)

    async def execute_fetchall(self, sql, parameters):
        await asyncio.sleep(_COMMIT_S * (sql == "COMMIT"))
        if not self._process.step():
            raise asyncio.CancelledError
        if self._disk.is_full and sql.startswith(("INSERT", "REPLACE")):
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        rows = self._sqlite.execute(sql, parameters).fetchall()
        if sql == "COMMIT":
            self._disk.on_commit(self._sqlite)
        return rows


class Machine:
    """Its tasks outlive an agent. A task's command is its duration and its exit code."""

    def __init__(self, name, cpus):
        self.name, self.cpus = name, cpus
        self.runs = {}
        self.launches = {}
        self.retired = {}
        self.on_change = lambda: None
        self.on_start = lambda machine, launch: None

    @property
    def running(self):
        return [key for key, outcome in self.runs.items() if outcome is None]

    def start(self, launch):
        self.on_start(self, launch)
        self.runs[launch.key], self.launches[launch.key] = None, launch
        seconds, exit_code = launch.command
        if seconds != "forever":
            self.end_later(float(seconds), launch.key, Outcome(int(exit_code)))

    def end_later(self, seconds, key, outcome):
        asyncio.get_running_loop().call_later(seconds, self._end, key, outcome)

    def _end(self, key, outcome):
        if key in self.running:
            self.runs[key] = outcome
            self.on_change()

    def lose_power(self):
        self.runs.update(dict.fromkeys(self.running, LOST))


class SimulatedRunner:
    """One agent's hold on a machine."""

    def __init__(self, machine, process):
        self._machine, self._process = machine, process
        self.runs = machine.runs
        self.retired_outcome = machine.retired.get
        self.on_change = lambda: None
        machine.on_change = lambda: process.is_alive and self.on_change()

    async def start(self, launches):
        for launch in launches:
            if self._process.step():
                self._machine.start(launch)
            await asyncio.sleep(0.001)

    def stop(self, key):
        if self._process.step():
            self._machine.end_later(0.3, key, Outcome(STOPPED))

    def retire(self, key):
        if self._process.step():
            self._machine.retired[key] = self.runs.pop(key)
