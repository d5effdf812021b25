"""Fits a LoRA adapter to a checkpoint whose channels AWQ or SmoothQuant has rescaled.

It finds the model that the adapter was trained on, and the scales between that model and the one that is served.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from nybble.checkpoint.config import read_config
from nybble.checkpoint.files import Stamp, fetch_weights, has_weights, lacks_weights, stamp_shards
from nybble.checkpoint.folds import FoldedScales, estimate_scales, has_folds, read_folds
from nybble.checkpoint.peft import Fit, PeftConfig
from nybble.checkpoint.reader import NameAliases, open_checkpoint
from nybble.checkpoint.record import Record, read_record
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.settings import Settings
from nybble.core.specs import MatrixSlice, Targets

SERVED, SOURCE = "served", "source"  # The values of `trained_on` that are not a model's name.

_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")
_SNAPSHOT = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[^/]+/?")
# Unsloth's copies in bitsandbytes, which folds nothing. It publishes the float model without that ending.
_BITSANDBYTES = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_QUANTIZED = re.compile(r"(?<![a-z])(awq|quant|quanti[sz]ed|4[-_]?bit|int4|w4a16)(?![a-z])", re.IGNORECASE)
_IF_SERVED = (
    f'If it was trained on this very checkpoint, say so with "trained_on": "{SERVED}", in the JSON of --lora-modules, '
    "in the body of /v1/load_lora_adapter or in the LoRARequest."
)

log = logging.getLogger(__name__)


class LoraFitter:
    """Fits adapters to one checkpoint. Unless it `downloads`, it does not compare weights that are on the hub."""

    def __init__(
        self, settings: Settings, files: ModelFiles, targets: Targets, aliases: NameAliases, *, downloads: bool
    ) -> None:
        self._settings, self._files, self._folder = settings, files, Path(files.folder)
        self.targets, self._aliases, self._downloads = targets, aliases, downloads
        self._fused = {name: rows for _, each in targets.values() for name, rows in each.items() if rows.module != name}
        self._sizes = {name: (inputs, rows.size) for inputs, each in targets.values() for name, rows in each.items()}
        self._estimates: tuple[dict[Path, Stamp], Fit] | None = None  # Adapters mostly share one base.

    def fit(self, config: PeftConfig, saved_ns: int, trained_on: str | None) -> Fit | None:
        """Returns the scales for an adapter's updates, or None if it fits as it is.

        `trained_on` overrides the base model that `config` names, and `saved_ns` is when that config was saved.
        """
        if trained_on == SERVED or self._settings.load_format == "dummy":
            return None
        name, revision = (trained_on, None) if trained_on else (config.base_model_name_or_path, config.revision)
        if name.startswith("unsloth/") and _BITSANDBYTES.search(name):
            name, revision = _BITSANDBYTES.sub("", name), None
        base = None if trained_on == SOURCE else self._find(name, revision)
        base_has_folds = "awq" in _short_name(name) or bool(base and has_folds(ModelFiles(str(base)), {}, None))
        if not base_has_folds and not has_folds(self._files, self._settings.hf_overrides, self._settings.download_dir):
            return None
        record = read_record(self._folder)
        if self._is_served(name, revision, base, record):
            if base and not trained_on and _is_newer(base, saved_ns):
                cause = f"It names {base} as its base model, but the weights there are newer than it is"
                raise StartupError(f"{cause}, so they may have been replaced. {_remedies(record)}")
            return None
        folds = self._read_folds(record) if record else {}
        if record and (trained_on == SOURCE or (not base_has_folds and self._is_source(name, base, record))):
            return partial(self._recorded, folds)
        if base is None or not has_weights(base):
            raise StartupError(_without_base("" if trained_on == SOURCE else name, revision, record))
        if lacks_weights(self._files) and not self._downloads:
            return None
        return self._estimated(base, folds, _remedies(record))

    def _find(self, name: str, revision: str | None) -> Path | None:
        """Finds a model's folder on this machine. Nothing is downloaded, since a float model is large."""
        with suppress(OSError, RuntimeError):  # The name is too long, or begins with the home of no user.
            if name and ((folder := Path(name).expanduser()) / "config.json").is_file():
                return folder
        for hub_cache in self._settings.download_dir, None:
            with suppress(HFValidationError):
                found = try_to_load_from_cache(_hub_name(name), "config.json", hub_cache, revision)
                if isinstance(found, str):
                    return Path(found).parent
        return None

    def _is_served(self, name: str, revision: str | None, base: Path | None, record: Record | None) -> bool:
        """Whether the base model is the served one: the same folder or repository, or a copy with the same record."""
        if base and (base.samefile(self._folder) or (record and record == read_record(base))):
            return True
        is_same_revision = revision in (self._settings.revision, self._folder.name)
        return is_same_revision and _hub_name(name) == self._files.repository

    def _is_source(self, name: str, base: Path | None, record: Record) -> bool:
        """Whether the base model is the one that was quantized. Its name decides, unless others may well share it."""
        owner, short = _HUB_NAME.fullmatch(_hub_name(name)), _short_name(name)
        if owner and owner[0] == record.model:
            return True
        if short != _short_name(record.model) or record.source_has_folds:
            return False
        if base or (owner and owner[1] == "unsloth"):
            return True
        is_another_owners = owner and "/" in record.model
        if is_another_owners or short == _short_name(self._settings.model) or _QUANTIZED.search(str(Path(name).parent)):
            return False
        log.warning(
            "An adapter's base model, %.200r, is not on this machine. By its name it is the float model that this "
            "checkpoint was made from, so the adapter is fitted to the checkpoint's scales. %s",
            name,
            _IF_SERVED,
        )
        return True

    def _read_folds(self, record: Record) -> dict[str, Tensor]:
        if record.method == "calibrated" and record.format_version == 1:
            raise StartupError(
                "Calibration folded scales into this checkpoint, and its format, version 1, does not record them. Run "
                f"`nybble quantize` on the float model again, which does. {_IF_SERVED}"
            )
        return read_folds(self._files, record, self._settings.download_dir)

    def _recorded(self, folds: dict[str, Tensor], matrix: str) -> FoldedScales:
        sizes = zip(FoldedScales._fields, self._sizes[matrix], strict=True)
        return FoldedScales(*(folds.get(f"{matrix}.{side}", torch.ones(size)) for side, size in sizes))

    def _estimated(self, base: Path, folds: dict[str, Tensor], remedies: str) -> Fit:
        """Estimates each matrix's scales when they are first asked for, by comparing it with the base model's."""
        stamps = stamp_shards(base)
        if self._estimates and self._estimates[0] == stamps:
            return self._estimates[1]
        with _comparing(base, remedies):
            before = open_checkpoint(base, read_config(base, {}), dummy=False, name_aliases=self._aliases)
        fetch_weights(self._files, self._settings.download_dir)
        config = read_config(self._folder, self._settings.hf_overrides)
        after = open_checkpoint(self._folder, config, dummy=False, name_aliases=self._aliases)
        if after.has_shifts():
            raise StartupError(
                "Smoothing gave this checkpoint's norms a bias, and an adapter of the float model cannot be fitted to "
                f"that. Use another build, or merge the adapter before quantizing. {_IF_SERVED}"
            )
        log.info("Fitting adapters to this checkpoint's scales, by comparing its weights with those of %s", base)

        @cache
        def estimate(matrix: str) -> FoldedScales:
            known = [self._recorded(each, matrix) for each in (folds, {})]
            inputs, outputs = map(len, known[0])

            def read(part: MatrixSlice) -> tuple[Tensor, Tensor]:
                old, new = (
                    each.read_linear(matrix, inputs, outputs, False, part, fused=self._fused.get(matrix)).dequantize()
                    for each in (before, after)
                )
                return old, new

            with _comparing(base, remedies):
                if scales := estimate_scales(read, inputs, outputs, known):
                    return scales
                raise StartupError(f"Their weights for {matrix} are unrelated.")

        self._estimates = stamps, estimate
        return estimate


@contextmanager
def _comparing(base: Path, remedies: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        cause = f"It must be fitted to this checkpoint's scales, but its base model, {base}, does not give them"
        raise StartupError(f"{cause}. {error} {remedies}") from None


def _without_base(name: str, revision: str | None, record: Record | None) -> str:
    fault = f"{name!r:.200} is not on this machine" if name else "it is not named"
    if _HUB_NAME.fullmatch(repository := _hub_name(name)):
        command = shlex.join(["hf", "download", repository, *(["--revision", revision] if revision else [])])
        fault += f". If it is on the hub, run `{command:.400}` and try again: nothing else is needed"
    return (
        "AWQ and SmoothQuant rescale a model's channels. So the adapter would give wrong answers unless it is fitted, "
        f"by comparing this checkpoint with the model that it was trained on. But {fault}. {_remedies(record)}"
    )


def _remedies(record: Record | None) -> str:
    source = f', or to "{SOURCE}" if that is {record.model}, which this checkpoint was made from' if record else ""
    return f'Set "trained_on" to the folder or hub name of the float model that it was trained on{source}. {_IF_SERVED}'


def _is_newer(folder: Path, time_ns: int) -> bool:
    """Whether a folder's weights were written after that time. Those of a commit in the hub's cache never change."""
    weights = [] if _SNAPSHOT.fullmatch(str(folder)) else folder.glob("*.safetensors")
    return any(path.stat().st_mtime_ns > time_ns for path in weights)


def _hub_name(name: str) -> str:
    """Turns a path into a hub cache, such as a trainer may have been given, into the repository's name."""
    return "/".join(snapshot.groups()) if (snapshot := _SNAPSHOT.fullmatch(name)) else name


def _short_name(name: str) -> str:
    """A model's name without its owner or parent folder, or the ending of a copy in bitsandbytes."""
    return _BITSANDBYTES.sub("", Path(_hub_name(name)).name.lower())
