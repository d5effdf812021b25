"""Draws the ratios of saved comparisons as one SVG: `python -m benchmarks.peers.chart RESULTS.json... -o CHART.svg`."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import msgspec

from benchmarks.peers.record import Record

# Mid-tones, since the page behind may be white or black.
INK, AHEAD, BEHIND = "#767e89", "#2f81d6", "#d1651a"
WIDTH, LEFT, RIGHT = 720, 190, 660
TOP, ROW, BAR = 52, 20, 13
LABELS = {"gap": "longest gap"} | {name: f"{name} to first token" for name in ("picture", "photo", "launch")}

Groups = dict[str, dict[str, float]]  # Ratios by heading, and then by figure.


def gather(records: Sequence[Record]) -> Groups:
    """Records of one title are joined. Where two have the same figure, the later one counts."""
    groups: Groups = {}
    for record in records:
        for name, figure in record.figures.items():
            for peer, ratio in figure.ratios.items():
                groups.setdefault(f"{record.title}, beside {peer}", {})[name] = ratio
    return groups


def draw(groups: Groups) -> Iterator[str]:
    """Bars grow from 1 on a logarithmic axis, so that half and twice are equally long."""
    powers = [math.log2(ratio) for ratios in groups.values() for ratio in ratios.values()]
    lowest, highest = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    height = TOP + ROW * (len(powers) + 1.5 * len(groups))

    def x_of(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(ratio) - lowest) / (highest - lowest), 1)

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:g}" width="{WIDTH}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'
    )
    caption = "How many times better Nybble is. Below 1, the peer is ahead."
    yield f"<title>{caption}</title>"
    yield _text(0, 16, caption)
    ticks = [2.0**power for power in range(lowest, highest + 1)]
    yield from (_text(x_of(tick), TOP - 8, f"{tick:g}", 'text-anchor="middle"') for tick in ticks)
    y = TOP
    for heading, ratios in groups.items():
        yield _text(0, y + 14, heading, 'font-weight="bold"')
        y += ROW
        for tick in ticks:
            line = f"M{x_of(tick)} {y}v{ROW * len(ratios)}"
            yield f'<path d="{line}" stroke="{INK}" opacity="{1 if tick == 1 else 0.25}"/>'
        for name, ratio in ratios.items():
            start, end = sorted((x_of(1), x_of(ratio)))
            colour = AHEAD if ratio >= 1 else BEHIND
            yield _text(LEFT - 12, y + 14, LABELS.get(name, name.replace("_", " ")), 'text-anchor="end"')
            yield f'<rect x="{start}" y="{y + 3}" width="{end - start:.1f}" height="{BAR}" fill="{colour}"/>'
            yield _text(end + 6, y + 14, f"{ratio:.2f}", f'font-weight="bold" fill="{colour}"')
            y += ROW
        y += ROW // 2
    yield "</svg>\n"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(words)}</text>'


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that `make bench` saved")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the SVG file")
    options = parser.parse_args(words)
    records = []
    try:
        for path in options.results:
            records.append(msgspec.json.decode(path.read_bytes(), type=Record))
            for problem in records[-1].problems:
                print(f"warning: {path}: {problem}", file=sys.stderr)
        if not (groups := gather(records)):
            sys.exit("error: these results hold no ratio. Run `make bench` with a peer.")
        options.output.write_text("\n".join(draw(groups)))
    except msgspec.DecodeError as error:
        sys.exit(f"error: {path} was not saved by `make bench` ({error}).")
    except OSError as error:
        sys.exit(f"error: {error}.")


if __name__ == "__main__":
    main()
