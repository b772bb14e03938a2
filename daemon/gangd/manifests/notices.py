"""What a manifest asks for that is done otherwise here, or not at all."""


class Notices:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}

    def add(self, line: str) -> None:
        self._lines[line] = None

    def ignored(self, what: str) -> None:
        self.add(f"not honoured: {what}")

    def lines(self) -> list[str]:
        return list(self._lines)
