"""Tables, times and JSON for the terminal."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import click

from gangd_schemas.quantities import Quantity, format_amount, format_duration

_EARLIEST_REAL_MS = 10**12


def printable(text: str) -> str:
    """Users' text must not reach the terminal as escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def notify(text: str) -> None:
    click.echo(f"gangd: {printable(text)}", err=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> str:
    lines = [list(header)] if header else []
    lines += [[printable(str(cell)) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_json(value: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def is_virtual(time_ms: int) -> bool:
    """A simulation's time starts at 0."""
    return time_ms < _EARLIEST_REAL_MS


def clock(time_ms: int) -> str:
    if is_virtual(time_ms):
        return f"{time_ms / 1000:.3f}".rstrip("0").rstrip(".") + "s"
    return f"{datetime.fromtimestamp(time_ms / 1000):%Y-%m-%d %H:%M:%S}"


def wall_ms() -> int:
    return time.time_ns() // 10**6


def age(then_ms: int, now_ms: int) -> str:
    return format_duration(max(0, now_ms - then_ms) // 1000 * 1000)


def amount(name: str, quantity: Quantity) -> str:
    """Totals can pass the limit on a single quantity, so numbers are not parsed."""
    thousandths = int(quantity[:-1]) if isinstance(quantity, str) else round(quantity * 1000)
    return format_amount(name, thousandths)


def amounts(quantities: Mapping[str, Quantity]) -> str:
    return ", ".join(f"{amount(name, each)} {name}" for name, each in quantities.items())
