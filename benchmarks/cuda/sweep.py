"""Times other tiles, for whoever tunes `backends/cuda/tiles.py`: `python -m benchmarks.cuda.sweep [WORD ...]`."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

from triton.runtime.errors import OutOfResources

from benchmarks.cuda.bench import Bench, Calls
from benchmarks.cuda.kernels import DELTA_RULE, EXPERTS, GQA_7B, GQA_72B, LARGE, MAMBA, MLA, SMALL
from nybble.backends.cuda import tiles
from nybble.backends.cuda.tiles import Tile
from nybble.core.specs import WeightSpec

_WORKSPACE = 2**12, 2**24  # Counters and partial sums of split-K, for any tile.


class Work(NamedTuple):
    name: str
    calls: Callable[[], Calls]
    chooser: str  # The function of `tiles` that is replaced.
    candidates: list[Tile]


def tiles_of(rows: list[int], shapes: list[tuple[int, int, int]], stages: list[int]) -> list[Tile]:
    """A shape is columns, warps and occupancy."""
    return [Tile(height, *shape[:2], depth, shape[2]) for height, shape, depth in product(rows, shapes, stages)]


def works(bench: Bench) -> Iterator[Work]:
    narrow = tiles_of([16], [(64, 4, 2), (64, 4, 4), (64, 4, 6), (128, 4, 2), (128, 4, 4), (256, 8, 2)], [3, 5])
    by_rows = {
        1: narrow,
        32: tiles_of([32], [(64, 4, 4), (128, 4, 3), (128, 8, 2)], [3, 4]),
        64: tiles_of([64], [(64, 4, 3), (128, 4, 2), (128, 8, 2)], [3, 4]),
        256: tiles_of([128], [(64, 4, 2), (128, 8, 1), (256, 8, 1)], [3, 4]),
    }
    products, experts = cache(bench.products), cache(partial(bench.experts, *EXPERTS))
    for (name, spec), (rows, candidates) in product((LARGE | SMALL).items(), by_rows.items()):
        yield Work(f"{name}, {rows} rows", lambda s=spec, r=rows: products(s, "w4a16")(r), "matmul", candidates)
    head = WeightSpec(inputs=3584, outputs=152064, element="float16")
    for rows in 1, 256:
        yield Work(f"7B head, {rows} rows", lambda r=rows: products(head, "w16a32")(r), "matmul", by_rows[rows])
    for tokens in 1, 256:
        yield Work(f"Experts, {tokens} tokens", lambda t=tokens: experts()(t)[0], "matmul", narrow)

    def attention(name: str, chooser: str, candidates: list[Tile], *shape: object) -> Work:
        return Work(name, lambda: bench.attention(*shape)[0], chooser, candidates)

    decode = tiles_of([16], [(32, 2, 6), (64, 4, 2), (64, 4, 3), (128, 4, 1), (128, 8, 1)], [3, 5])
    for sequences, context in (1, 256), (1, 32768), (256, 256), (32, 16384):
        yield attention(
            f"Decode attention, {sequences} x {context}", "decode_attention", decode, *GQA_7B, sequences, context
        )
    latent = tiles_of([16], [(32, 4, 2), (32, 8, 1), (64, 4, 1), (64, 8, 1)], [3, 5])
    for sequences, context in (1, 256), (32, 16384):
        yield attention(f"MLA decode, {sequences} x {context}", "decode_attention", latent, *MLA, sequences, context)
    prefill = tiles_of([128], [(64, 8, 1), (128, 8, 1)], [3, 5]) + tiles_of([64], [(64, 4, 2), (128, 4, 1)], [3, 5])
    for name, shape in ("Causal attention", GQA_72B), ("MLA prefill", MLA):
        yield attention(name, "prefill_attention", prefill, *shape, 1, 4096, 4096)

    by_token = tiles_of([1], [(32, 8, 3), (64, 8, 2), (128, 16, 1)], [1])
    by_chunk = tiles_of([16, 32, 64], [(32, 4, 2), (64, 4, 2)], [1])
    for name, layer in ("Delta rule", DELTA_RULE), ("Mamba-2 scan", MAMBA):
        for count in 1, 256:
            yield Work(
                f"{name}, {count} x 1", lambda s=layer, c=count: bench.recurrent(s, c)[0], "decode_scan", by_token
            )
        yield Work(f"{name}, a prompt", lambda s=layer: bench.recurrent(s, 1, 4096)[0], "prefill_scan", by_chunk)


def chosen_works(words: list[str], *, small: bool) -> tuple[Bench, list[Work]]:
    with patch.object(tiles, "most_partial_sums", return_value=_WORKSPACE):
        bench = Bench("float16", small=small)
    return bench, [work for work in works(bench) if not words or any(word in work.name for word in words)]


def compile_share(words: list[str], workers: int, worker: int) -> None:
    """Runs some of the tiles once, so that Triton has them on disk."""
    _, chosen = chosen_works(words, small=False)
    for work in chosen:
        own = [tile for tile in work.candidates if hash(tile) % workers == worker]
        for tile, call in product(own, work.calls()[:1] if own else ()):
            with patch.object(tiles, work.chooser, return_value=tile), suppress(OutOfResources):
                call()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the work whose name has one of these")
    parser.add_argument("--small", action="store_true", help="toy sizes and one tile, to try this command itself")
    options, workers = parser.parse_args(), min(8, os.cpu_count() or 1)
    if not options.small:
        with multiprocessing.get_context("fork").Pool(workers) as pool:
            pool.map(partial(compile_share, options.words, workers), range(workers))
    bench, chosen = chosen_works(options.words, small=options.small)
    with bench.backend.stepping():
        for work in chosen:
            calls, timings = work.calls(), []
            for tile in work.candidates[: 1 if options.small else None]:
                with patch.object(tiles, work.chooser, return_value=tile), suppress(OutOfResources):
                    timings.append((bench.seconds(calls), tile))
            print(f"{work.name}: {bench.seconds(calls) * 1e6:,.1f} µs as it is")
            for seconds, tile in sorted(timings):
                print(f"  {seconds * 1e6:,.1f} µs with {tile}", flush=True)


if __name__ == "__main__":
    main()
