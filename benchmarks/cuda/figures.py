"""What a stage measures. It prints each figure at once, so that one that runs out of time loses only the rest."""

import json
from typing import NamedTuple

_MARK = "figure: "


class Figure(NamedTuple):
    work: str
    value: float
    unit: str
    target: float | None = None  # The least that an H100 should reach.

    def tell(self) -> None:
        print(_MARK + json.dumps(self), flush=True)

    def row(self, *, has_targets: bool) -> tuple[str, str, str]:
        verdict = ""
        if self.target and has_targets:
            verdict = f"{self.target:,g}: {'met' if self.value >= self.target else 'MISSED'}"
        return self.work, f"{self.value:,.{0 if self.value >= 100 else 2}f} {self.unit}", verdict


def read_figures(log: str) -> list[Figure]:
    return [Figure(*json.loads(line.removeprefix(_MARK))) for line in log.splitlines() if line.startswith(_MARK)]
