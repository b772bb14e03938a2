"""How a benchmark reports: each figure beside its target and its baseline."""

from typing import NamedTuple


class Figure(NamedTuple):
    work: str
    measured: str
    target: str = ""
    met: bool | None = None
    baseline: str = ""

    def __str__(self):
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        return f"| {self.work} | {self.measured} | {self.baseline} | {self.target} | {verdict} |"
