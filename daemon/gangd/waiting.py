"""Small helpers for long-running asyncio tasks."""

import asyncio
import signal
from collections.abc import Awaitable, Coroutine
from typing import Any


class Signal:
    """Wakes whoever is waiting now. Check your condition, then wait: nothing is remembered."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[bool], None] = {}

    def fire(self) -> None:
        for future in self._waiting:
            _settle(future, True)

    async def wait(self, timeout_s: float | None = None) -> bool:
        """False if the time ran out."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bool] = loop.create_future()
        # uvloop's timers are whole milliseconds, and one that rounds to zero would spin.
        timer = timeout_s is not None and loop.call_later(
            max(timeout_s, 0.001), _settle, future, False
        )
        self._waiting[future] = None
        try:
            return await future
        finally:
            del self._waiting[future]
            if timer:
                timer.cancel()


def _settle(future: asyncio.Future[bool], fired: bool) -> None:
    if not future.done():
        future.set_result(fired)


async def stop_task(task: asyncio.Future[Any]) -> None:
    """Cancels until it takes: Python 3.11's `wait_for` can swallow a cancellation."""
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.5)
    if not task.cancelled():
        task.exception()


async def first_of(*jobs: Coroutine[Any, Any, Any] | Awaitable[Any]) -> None:
    """Run these until one ends, stop the rest, and raise what it raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            await stop_task(task)


def on_termination() -> asyncio.Event:
    """Set by SIGINT or SIGTERM."""
    event = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
