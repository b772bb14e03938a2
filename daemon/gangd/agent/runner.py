"""Seeing each run through to its end, whether this agent started it or found it running."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from gangd.agent.accounts import own_name
from gangd.agent.containers import complaint
from gangd.agent.launcher import Launcher
from gangd.agent.runs import CANNOT_RUN, KILLED, LOST, STOPPED, Launch, Outcome, RunKey
from gangd.agent.store import RunFolder, RunStore
from gangd.waiting import Signal, first_of, stop_task
from gangd_schemas.events import LaunchError

# Output takes a moment to drain after a task's own process ends; only then is the rest left over.
_DRAIN_S = 0.25
_POLL_S = 0.05
_PRUNE_EVERY_S = 600
_LAUNCH_CODES = {"no such command": 127, "no such folder": CANNOT_RUN, "not executable": CANNOT_RUN}
# The wrapper runs as the task does, so what it says may be anything.
_EXIT_CODES = {str(code): code for code in range(256)}
_SHUTDOWN_CODES = (129, KILLED, STOPPED)


class _Watch:
    """The wrapper writes to its FIFO when the task exits, and closes it when the output is in."""

    def __init__(self, folder: RunFolder) -> None:
        self.changed = Signal()
        self.must_stop = False
        self.has_exited = "exit" in folder.said()
        self.is_closed = False
        self._fifo = -1
        try:
            self._fifo = os.open(folder.alive, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            self.is_closed = True
            return
        asyncio.get_running_loop().add_reader(self._fifo, self._read)
        # A FIFO whose writer left before it was opened never polls as readable.
        self._read()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if os.read(self._fifo, 4096):
                self.has_exited = True
            else:
                self.close()
        self.changed.fire()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            asyncio.get_running_loop().remove_reader(self._fifo)
            os.close(self._fifo)


class ProcessRunner:
    def __init__(
        self, store: RunStore, launcher: Launcher, grace_s: float, output_cap_bytes: int
    ) -> None:
        self._store = store
        self._launcher = launcher
        self._grace_s = grace_s
        self._output_cap_bytes = output_cap_bytes
        self.runs: dict[RunKey, Outcome | None] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.stops_are_losses = False
        """Set when the agent stops tasks for its own sake, so that they are requeued."""
        self._watches: dict[RunKey, _Watch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._started = Signal()
        for key in store.active_keys():
            self.runs[key] = store.active(key).outcome()
            if self.runs[key] is None:
                self._supervise(key)

    async def run(self) -> None:
        try:
            await first_of(self._failure, self._cap_output(), self._prune())
        finally:
            for task in list(self._tasks):
                await stop_task(task)

    async def start(self, launches: Sequence[Launch]) -> None:
        try:
            self._store.note_starts(launches)
        except OSError as error:
            outcome = Outcome(
                CANNOT_RUN, "cannot start", f"the agent's data folder: {error.strerror}"
            )
            self.runs.update({launch.key: outcome for launch in launches})
            self.on_change()
            return
        for launch in launches:
            self.runs[launch.key] = None
            if failure := await self._launcher.spawn(self._path(launch.key), launch):
                await self._launcher.release(self._path(launch.key), tidy=True)
                self._finish(launch.key, failure)
            else:
                self._supervise(launch.key)
            # Thousands of starts must not hold up a heartbeat.
            await asyncio.sleep(0)

    def stop(self, key: RunKey) -> None:
        if watch := self._watches.get(key):
            watch.must_stop = True
            watch.changed.fire()

    def retire(self, key: RunKey) -> None:
        del self.runs[key]
        self._store.retire(key)

    def retired_outcome(self, key: RunKey) -> Outcome | None:
        return self._store.retired_outcome(key)

    def _path(self, key: RunKey) -> str:
        return str(self._store.active(key).path)

    def _supervise(self, key: RunKey) -> None:
        self._watches[key] = _Watch(self._store.active(key))
        task = asyncio.ensure_future(self._see_through(key, self._watches[key]))
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        self._started.fire()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    async def _see_through(self, key: RunKey, watch: _Watch) -> None:
        folder = self._store.active(key)
        try:
            while not (watch.is_closed or watch.has_exited or watch.must_stop):
                await watch.changed.wait()
            was_stopped = not (watch.is_closed or watch.has_exited)
            if watch.has_exited and not watch.is_closed:
                await watch.changed.wait(_DRAIN_S)
            tidy = watch.is_closed and bool({"clean", "error"} & folder.said().keys())
            if not tidy:
                await self._end_tree(key, watch)
            ran_out_of_memory = await self._launcher.release(self._path(key), tidy)
        finally:
            watch.close()
        del self._watches[key]
        outcome = _outcome_of(folder, ran_out_of_memory)
        self._finish(key, LOST if was_stopped and self.stops_are_losses else outcome)

    async def _end_tree(self, key: RunKey, watch: _Watch) -> None:
        loop, signal_tree = asyncio.get_running_loop(), self._launcher.signal_tree
        deadline_s, folder = loop.time() + self._grace_s, self._store.active(key)
        # A wrapper that has only just started has no task yet to hear SIGTERM.
        while not (watch.is_closed or "started" in folder.said() or loop.time() >= deadline_s):
            await watch.changed.wait(_POLL_S)
        left = await signal_tree(self._path(key), signal.SIGTERM)
        while left or not watch.is_closed:
            await watch.changed.wait(_POLL_S)
            overdue = loop.time() >= deadline_s
            left = await signal_tree(self._path(key), signal.SIGKILL if overdue else 0)
            if overdue and not left:
                return

    def _finish(self, key: RunKey, outcome: Outcome) -> None:
        folder = self._store.active(key)
        folder.cap_output(self._output_cap_bytes)
        with suppress(OSError):
            folder.set_outcome(outcome)
        self.runs[key] = outcome
        self.on_change()

    async def _cap_output(self) -> None:
        while True:
            await (asyncio.sleep(1) if self._watches else self._started.wait())
            for key in self._watches:
                self._store.active(key).cap_output(self._output_cap_bytes)

    async def _prune(self) -> None:
        while True:
            await asyncio.to_thread(self._store.prune)
            await asyncio.sleep(_PRUNE_EVERY_S)


def _outcome_of(folder: RunFolder, ran_out_of_memory: bool) -> Outcome:
    said, facts = folder.said(), folder.facts()
    if (error := said.get("error", "")) in _LAUNCH_CODES and facts:
        subject = facts.cwd if error == "no such folder" else facts.program
        if (account := said.get("account", "")) != own_name():
            subject = f"{(subject or '')[:800]} (or not open to the account {account[:64]})"
        return Outcome(_LAUNCH_CODES[error], cast(LaunchError, error), subject)
    if error == "cannot start":
        return Outcome(CANNOT_RUN, "cannot start", said.get("detail", "")[:1000])
    code = _EXIT_CODES.get(said.get("exit", ""), KILLED)
    if code in _SHUTDOWN_CODES and not folder.is_from_this_boot:
        return LOST
    if code and ran_out_of_memory:
        return Outcome(code, "out of memory")
    if facts and facts.image and (detail := complaint(code, folder.last_output_lines())):
        return Outcome(code, "cannot start", detail)
    if code == _LAUNCH_CODES["no such command"] and facts and _exec_failed(folder):
        if "/" in facts.program:
            return Outcome(code, "cannot start", f"{facts.program[:800]}: no such interpreter")
        return Outcome(code, "no such command", facts.program)
    return Outcome(code)


def _exec_failed(folder: RunFolder) -> bool:
    """A shell builtin, or a script whose interpreter is missing, passes the wrapper's checks."""
    return folder.read_output(0, 100)[1].startswith(b"gangd-task: ")
