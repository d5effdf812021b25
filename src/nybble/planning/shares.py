"""Which part of each matrix a rank holds."""

from msgspec.structs import replace

from nybble.backends.catalog import choose_kernel
from nybble.core.plan import Device, Share, Span, WeightSpec
from nybble.layers.base import Matrix


def deal(units: int, rank: int, ranks: int) -> Span:
    """As even as can be: 231 units over 2 ranks are 116 and 115."""
    size, larger = divmod(units, ranks)
    start = rank * size + min(rank, larger)
    return start, start + size + (rank < larger)


def share_of(matrix: Matrix, source: str, spec: WeightSpec, rank: int, devices: list[Device], *, exact: bool) -> Share:
    spans = {"inputs": (0, matrix.inputs), "outputs": (0, matrix.outputs)}
    if matrix.split:
        unit = spans[matrix.split.axis][1] // matrix.split.units
        first, last = deal(matrix.split.units, rank, len(devices))
        spans[matrix.split.axis] = first * unit, last * unit
    spec = replace(spec, **{axis: stop - start for axis, (start, stop) in spans.items()})
    return Share(
        source=source,
        spec=spec,
        inputs=spans["inputs"],
        outputs=spans["outputs"],
        has_bias=spans["inputs"][0] == 0,
        kernel=choose_kernel(spec, devices[rank], exact=exact or matrix.exact),
    )
