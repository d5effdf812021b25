"""What a comparison found, as it is printed and saved."""

from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from nybble.bench.results import advantage

NYBBLE = "Nybble"


class Figure(Struct):
    """It is the median of the rounds, since a shared machine's bandwidth rises as well as falls."""

    unit: str
    rounds: dict[str, list[float]] = {}  # By engine.
    ratios: dict[str, float] = {}  # By peer. Above 1, Nybble is ahead.

    def add(self, engine: str, value: float) -> None:
        self.rounds.setdefault(engine, []).append(value)
        medians = {name: [median(values)] for name, values in self.rounds.items()}
        if ours := medians.pop(NYBBLE, None):
            self.ratios = {peer: advantage(self.unit, ours, over=theirs) for peer, theirs in medians.items()}

    def cell(self, engine: str) -> str:
        return f"{median(self.rounds[engine]):,.1f}" if engine in self.rounds else ""


class Record(Struct):
    title: str
    machine: str
    engines: dict[str, str]  # The command or the URL of each.
    figures: dict[str, Figure] = {}
    picture_tokens: dict[str, int] = {}  # In the whole prompt, by engine.
    idle_load: dict[str, float] = {}  # The most cores that each used, on average over another's turn.
    problems: list[str] = []

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def table(self) -> str:
        """In Markdown, with its columns lined up."""
        peers = [name for name in self.engines if name != NYBBLE]
        rows = [[self.title, "Unit", NYBBLE, *(header for peer in peers for header in (peer, "Ratio"))]]
        for name, figure in self.figures.items():
            rows.append([name, figure.unit, figure.cell(NYBBLE)])
            for peer in peers:
                rows[-1] += figure.cell(peer), f"{figure.ratios[peer]:.2f}" if peer in figure.ratios else ""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
