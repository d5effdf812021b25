"""The scales that AWQ and SmoothQuant fold into a checkpoint's matrices: as recorded, or as estimated from the weights.

A fold multiplies a matrix's columns by some scales, and divides the norm or the matrix before it by the same. The model
computes what it did, but between the two its activations have changed. So a LoRA update of either matrix must be scaled
as that matrix was.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor

from nybble.checkpoint.config import read_config
from nybble.checkpoint.files import fetch_file
from nybble.checkpoint.formats import detect_format
from nybble.checkpoint.record import FOLDS_FILE, RECIPE_FILE, RECORD_FILE, Record, read_record
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.specs import MatrixSlice

_STEPS_WITHOUT_FOLDS = {"Quantization", "GPTQ", "AutoRound", "SparseGPT", "WandaPruning", "ConstantPruning"}
_SAMPLE = 256  # Each scale is estimated from so many weights.
_ROUNDS = 3
_MAY_SMOOTH = "awq", "ascend"
_AS_GOOD = 1.2  # Known scales are taken if their squared error is within this factor of the estimate's.
_UNRELATED = 0.5  # The share of a matrix's power that, left unexplained, shows another model.


class FoldedScales(NamedTuple):
    """The factors that a matrix's columns and rows have been multiplied by."""

    inputs: Tensor
    outputs: Tensor


def has_folds(files: ModelFiles, overrides: dict[str, Any], download_dir: str | None) -> bool:
    """Whether scales may have been folded into a checkpoint. In compressed-tensors, only the recipe can tell."""
    folder = Path(files.folder)
    if record := read_record(folder):
        return record.method == "calibrated" or record.source_has_folds
    method = None
    with suppress(StartupError):  # Adapters are often trained on a format that is not read here, such as HQQ.
        method = detect_format(folder, read_config(folder, overrides)).name
    steps: set[str] = set()
    with suppress(StartupError, FileNotFoundError):
        if method == "compressed-tensors":
            fetch_file(files, RECIPE_FILE, download_dir)
        steps = set(re.findall(r"(\w+)Modifier\b", (folder / RECIPE_FILE).read_text(errors="replace")))
    is_unknown = method == "compressed-tensors" and not steps
    return method in _MAY_SMOOTH or bool(steps - _STEPS_WITHOUT_FOLDS) or is_unknown


def write_folds(folder: Path, folds: Mapping[str, Tensor]) -> str:
    """Saves scales under keys such as MATRIX.inputs and MATRIX.outputs. Returns the file's SHA-256."""
    content = save({name: scales.clone() for name, scales in folds.items()})
    (folder / FOLDS_FILE).write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def read_folds(files: ModelFiles, record: Record, download_dir: str | None) -> dict[str, Tensor]:
    """Reads what `write_folds` saved, and checks it against the record."""
    if record.method == "rtn":
        return {}
    fetch_file(files, FOLDS_FILE, download_dir)
    path = Path(files.folder, FOLDS_FILE)
    content = path.read_bytes() if path.is_file() else None
    if content is None or hashlib.sha256(content).hexdigest() != record.folds_sha256:
        fault = "is missing" if content is None else f"is not the file that {RECORD_FILE} describes"
        raise StartupError(
            f"It needs the scales that calibration folded into the model, but {path} {fault}. Copy or download that "
            "file again, or quantize the model again."
        )
    return load(content)


def estimate_scales(
    read: Callable[[MatrixSlice], tuple[Tensor, Tensor]], inputs: int, outputs: int, known: Iterable[FoldedScales]
) -> FoldedScales | None:
    """Finds the scales that turn one matrix into another, by alternating least squares. None says that none do.

    `read` gives a part of both matrices. The first rows hold every column's scale, and the first columns every row's.
    """
    rows, columns = min(_SAMPLE, outputs), min(_SAMPLE, inputs)
    top = _normalized(*read(MatrixSlice((0, rows), (0, inputs))))
    left = _normalized(*read(MatrixSlice((0, outputs), (0, columns))))
    top_products, top_squares, left_products, left_squares = (
        before * each for before, after in (top, left) for each in (after, before)
    )
    of_inputs, of_outputs = torch.ones(inputs), torch.ones(outputs)
    for _ in range(_ROUNDS):
        of_inputs = _ratio(of_outputs[:rows] @ top_products, of_outputs[:rows].square() @ top_squares)
        of_outputs = _ratio(left_products @ of_inputs[:columns], left_squares @ of_inputs[:columns].square())

    def error(scales: FoldedScales) -> float:
        of_top = top[0] * scales.inputs * scales.outputs[:rows, None] - top[1]
        of_left = left[0] * scales.inputs[:columns] * scales.outputs[:, None] - left[1]
        return float(of_top.square().sum()) + float(of_left.square().sum())

    estimate, nearest = FoldedScales(of_inputs, of_outputs), min(known, key=error)
    if not (least := error(estimate)) <= _UNRELATED * sum(float(after.square().sum()) for _, after in (top, left)):
        return None
    return nearest if error(nearest) <= _AS_GOOD * least else estimate


def _normalized(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each row by its length, since its quantization error is in proportion to that."""
    lengths = after.norm(dim=1, keepdim=True)
    lengths = lengths.where(lengths > 0, 1)
    return before / lengths, after / lengths


def _ratio(products: Tensor, squares: Tensor) -> Tensor:
    return (products / squares).where(squares > 0, 1)
