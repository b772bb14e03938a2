"""The errors that users see."""

import difflib
import reprlib
from collections.abc import Iterable


class GangdError(Exception):
    """A failure whose message is written for the user."""


class RefusedError(GangdError):
    """An event or query was refused, and nothing changed."""

    def __init__(self, code: str, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retry = retry


def invalid(path: str, problem: str) -> RefusedError:
    return RefusedError("invalid", f"{path}: {problem}" if path else problem)


def quoted(value: object) -> str:
    """A user's value, escaped and short enough for a message."""
    text = repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """`; did you mean 'x'?` for the nearest known word, or nothing."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:80].lower(), by_lower, n=1, cutoff=0.65)
    return f"; did you mean {by_lower[close[0]]!r}?" if close else ""
