"""systemd's notification protocol (sd_notify), and log lines that suit its journal."""

import asyncio
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def notify(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(), "\0" + path[1:] if path[0] == "@" else path)


def notify_reloading() -> None:
    notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")


async def supervised(is_healthy: Callable[[], bool] = lambda: True) -> None:
    """Report ready, and feed the watchdog until cancelled. A broker that is down is no failure."""
    interval_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 3e6
    notify("READY=1")
    try:
        while interval_s:
            if is_healthy():
                notify("WATCHDOG=1")
            await asyncio.sleep(interval_s)
        await asyncio.Event().wait()
    finally:
        notify("STOPPING=1")


class _Lines(logging.Formatter):
    """One logfmt line a record. The journal adds the time itself, and reads the level from <N>."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {"level": record.levelname.lower(), "msg": record.getMessage()}
        if record.exc_info:
            fields["trace"] = self.formatException(record.exc_info)
        line = " ".join(f"{k}={v if v.isalnum() else json.dumps(v)}" for k, v in fields.items())
        if "JOURNAL_STREAM" in os.environ:
            return f"<{_SYSLOG_LEVELS.get(record.levelno, 2)}>{line}"
        return f"time={self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {line}"


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    logging.getLogger().addHandler(handler)
    logging.getLogger("gangd").setLevel(level)
