"""Helper processes that come back when they die, and end when their parent does."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gangd.waiting import stop_task
from gangd_schemas.errors import GangdError

READY = "ready"

log = logging.getLogger("gangd")


async def parent_gone() -> None:
    """Returns when standard input closes, which it does even if the parent is killed."""
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    await reader.read()


class _Child:
    def __init__(self, name: str, arguments: tuple[str, ...]) -> None:
        self._name = name
        self._arguments = arguments

    async def start(self) -> None:
        # In a session of its own, Ctrl-C reaches only the parent, which then stops it in order.
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert self.process.stdout
        if (await self.process.stdout.readline()).strip() != READY.encode():
            await self.process.wait()
            raise GangdError(f"the {self._name} did not start")

    async def keep_running(self) -> None:
        while True:
            log.warning("the %s exited with code %d", self._name, await self.process.wait())
            await asyncio.sleep(0.5)
            with suppress(GangdError):
                await self.start()


@asynccontextmanager
async def child(name: str, *arguments: str, patience_s: float = 5) -> AsyncIterator[None]:
    """Runs `python -m ARGUMENTS`, which prints READY. On leaving, it gets SIGTERM."""
    helper = _Child(name, arguments)
    await helper.start()
    keeper = asyncio.ensure_future(helper.keep_running())
    try:
        yield
    finally:
        await stop_task(keeper)
        with suppress(ProcessLookupError):
            helper.process.terminate()
            try:
                await asyncio.wait_for(helper.process.wait(), patience_s)
            except TimeoutError:
                helper.process.kill()
                await helper.process.wait()
