"""The output folder appears whole or not at all: it is written under another name, and then renamed."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from nybble.checkpoint.record import RECORD_FILE
from nybble.core.errors import NybbleError
from nybble.core.sizes import size_text


@contextmanager
def staged(out: Path, *, overwrite: bool, size: int, inputs: list[Path]) -> Iterator[Path]:
    """Gives the folder to fill. Whatever would stop it from becoming `out` is refused now, and not after the work."""
    out, suffix = out.resolve(), secrets.token_hex(4)
    staging = out.parent / f"{out.name}.partial-{suffix}"
    try:
        _check_replaceable(out, overwrite, inputs)
        staging.mkdir(parents=True)
        if (free := shutil.disk_usage(staging).free) < size:
            raise NybbleError(
                f"The checkpoint needs about {size_text(size)}, and {out.parent} has {size_text(free)} free. "
                "Make room, or choose another place."
            )
        yield staging
        for path in (*staging.rglob("*"), staging):
            _flush(path)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise NybbleError(f"Cannot make {out}: {error}. Check permissions and free space.") from None
        raise
    _publish(staging, out, out.parent / f"{out.name}.replaced-{suffix}" if overwrite and _is_ours(out) else None)


def _is_ours(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file()


def _check_replaceable(out: Path, overwrite: bool, inputs: list[Path]) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise NybbleError(f"{out} is a file. Name a folder to make.")
    if any(path.resolve().is_relative_to(out) for path in inputs):
        raise NybbleError(f"{out} holds the model or the calibration text. Name a new folder.")
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise NybbleError(f"{out} is mounted or is the working folder, so it cannot be replaced. Name a folder in it.")
    if any(out.iterdir()) and not _is_ours(out):
        raise NybbleError(f"{out} exists, and `nybble quantize` did not write it. Name a new folder.")
    if any(out.iterdir()) and not overwrite:
        raise NybbleError(f"{out} exists. Name a new folder, or pass --overwrite to replace it and all that it holds.")


def _publish(staging: Path, out: Path, aside: Path | None) -> None:
    """A rename replaces only an empty folder, so one that was filled meanwhile is safe."""
    try:
        if aside:
            out.rename(aside)
        staging.rename(out)
    except OSError as error:
        old = f" The one that was there is in {aside}." if aside and aside.exists() else ""
        raise NybbleError(
            f"The checkpoint is whole in {staging}. Move it to {out}, which failed: {error}.{old}"
        ) from None
    if aside:
        shutil.rmtree(aside, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
