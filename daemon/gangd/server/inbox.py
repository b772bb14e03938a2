"""Messages that wait for a round: bounded, and taken from each sender in turn."""

from collections import deque

from msgspec import Raw

from gangd_schemas import limits

_ROUND_BYTES = 2**20
_OVERHEAD_BYTES = 500


class Inbox:
    def __init__(self) -> None:
        self._by_sender: dict[str, deque[bytes | Raw]] = {}
        self._held: dict[str, int] = {}
        self.held_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._by_sender)

    def offer(self, sender: str, payload: bytes) -> bool:
        """False if there is no room. The last eighth is kept for senders with little waiting."""
        size = len(payload) + _OVERHEAD_BYTES
        held = self._held.get(sender, 0) + size
        room = limits.INBOX_BYTES if held < 2**16 else limits.INBOX_BYTES * 7 // 8
        if held > limits.INBOX_BYTES_PER_SENDER or self.held_bytes + size > room:
            return False
        self._by_sender.setdefault(sender, deque()).append(payload)
        self._held[sender] = held
        self.held_bytes += size
        return True

    def put_back(self, sender: str, parts: list[Raw]) -> None:
        """Items that a round left, to go before all else from their sender."""
        size = sum(map(len, parts)) + len(parts) * _OVERHEAD_BYTES
        self._by_sender.setdefault(sender, deque()).extendleft(part.copy() for part in parts[::-1])
        self._held[sender] = self._held.get(sender, 0) + size
        self.held_bytes += size

    def take(self) -> list[tuple[str, bytes | Raw]]:
        """A round's worth. An array is taken whole, so that its events meet the same cycle."""
        taken, size = [], 0
        while self._by_sender and size < _ROUND_BYTES:
            sender = next(iter(self._by_sender))
            waiting = self._by_sender.pop(sender)
            taken.append((sender, waiting.popleft()))
            cost = len(taken[-1][1]) + _OVERHEAD_BYTES
            size += cost
            self._held[sender] -= cost
            if waiting:
                self._by_sender[sender] = waiting
            else:
                del self._held[sender]
        self.held_bytes -= size
        return taken
