"""Writes the quantized checkpoint's tensors, under the names that the source gave them, and its config."""

import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from nybble.checkpoint.config import read_json
from nybble.checkpoint.folds import write_folds
from nybble.checkpoint.formats.awq import Awq
from nybble.checkpoint.formats.base import QuantScheme
from nybble.checkpoint.formats.compressed_tensors import CompressedTensors
from nybble.checkpoint.record import RECORD_FILE, FormatName, Record
from nybble.core.errors import StartupError
from nybble.core.weights import IntegerWeight, Weight, join
from nybble.layers.base import Matrix
from nybble.layers.recurrent import CausalConv1d
from nybble.quantize.output import ShardWriter
from nybble.quantize.recipe import BITS
from nybble.quantize.source import Layers, QuantizedBlock, SourceModel, matrices_of, weight_count

log = logging.getLogger(__name__)
_FORMATS: dict[str, type[Awq | CompressedTensors]] = {"awq": Awq, "compressed-tensors": CompressedTensors}
# The source's files that are copied. A trainer's folder holds much else, and the result may be published.
_COPIED = (
    *("tokenizer*.json", "added_tokens.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model"),
    *("*.tiktoken", "tekken.json", "chat_template.*", "*chat_templates/*", "*processor_config.json"),
    *("generation_config.json", "LICENSE*", "NOTICE*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)


def checkpoint_bytes(source: SourceModel, group_size: int) -> int:
    """Estimates the output's size. A group's scale and zero point take under 3 bytes."""
    quantized = source.quantized_count
    floats = weight_count([each for each in source.matrices if each.name not in source.ties]) - quantized
    return floats * source.float_type.itemsize + quantized * BITS // 8 + quantized // group_size * 3


class CheckpointWriter:
    """Writes a quantized checkpoint into a folder, block by block."""

    def __init__(self, folder: Path, source: SourceModel, format: FormatName, scheme: QuantScheme) -> None:
        """Copies the small files at once, so that one that cannot be read costs no work."""
        self._folder, self._source, self._format, self._scheme = folder, source, _FORMATS[format], scheme
        self._shards = ShardWriter(folder)
        self._float_modules = ["lm_head"]  # Engines call it that, whatever the file does.
        self._vision_encoders: list[str] = []
        self._folds: dict[str, Tensor] = {}
        for path in {path for pattern in _COPIED for path in source.folder.glob(pattern)}:
            if path.is_file():
                (copy := folder / path.relative_to(source.folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)

    def add(self, layers: Layers, quantized: QuantizedBlock) -> None:
        source = self._source
        for name in (name for path, layer in layers for name in layer.vectors(path)):
            self._add({source.checkpoint.stored_name(name): quantized.vectors.get(name, source.vector(name))})
            if name.startswith("visual."):  # A projector may have no matrix.
                self._vision_encoders.append(_vision_encoder_of(source.checkpoint.stored_name(name)))
        convolutions = (path for path, layer in layers if isinstance(layer, CausalConv1d))
        self._float_modules += map(source.checkpoint.stored_name, convolutions)
        modules = defaultdict(list)
        for matrix in matrices_of(layers):
            modules[self._module_of(matrix)].append(matrix)
        for module, matrices in modules.items():
            if matrices[0].name.startswith("visual."):
                self._vision_encoders.append(_vision_encoder_of(module))
            elif not source.is_quantized(matrices[0]) and matrices[0].name != "model.embed_tokens":
                self._float_modules.append(module)
            if matrices[0].name not in source.ties:
                self._add({f"{module}.{part}": each for part, each in self._tensors(matrices, quantized).items()})
        self._shards.end_block()
        self._folds |= quantized.folds

    def finish(self, record: Record) -> None:
        """Writes the rest. config.json comes last, so that a folder left by a crash cannot be taken for a model."""
        self._copy_unused_tensors()
        self._shards.close()
        if record.method == "calibrated":
            record = msgspec.structs.replace(record, folds_sha256=write_folds(self._folder, self._folds))
        (self._folder / RECORD_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        (self._folder / "config.json").write_text(json.dumps(self._config(), indent=2) + "\n")

    def _module_of(self, matrix: Matrix) -> str:
        """The module that a matrix is written to. Stacked experts are taken apart, and named one by one."""
        if not matrix.expert:
            return self._source.checkpoint.locate(matrix.name, matrix.outputs, matrix.fused).module
        parent, _, own = matrix.name.rpartition(".")
        *_, as_published = self._source.model.name_aliases.get(f".{own}", [f".{own}"])
        return self._source.checkpoint.stored_name(parent) + as_published

    def _tensors(self, matrices: list[Matrix], quantized: QuantizedBlock) -> dict[str, Tensor]:
        source, first = self._source, matrices[0]
        weights = [
            quantized.weights.get(each.name) or quantized.floats.get(each.name) or source.read(each)
            for each in matrices
        ]
        weight = _as_stored(matrices, weights)
        if isinstance(weight, IntegerWeight):
            tensors = self._format.tensors_for(weight, self._scheme, source.float_type)
        else:
            tensors = {"weight": weight.values.unflatten(1, first.kernel_shape or (first.inputs,))}
        if weight.bias is not None:
            module = source.checkpoint.locate(first.name, first.outputs, first.fused).module
            tensors["bias"] = weight.bias.to(source.checkpoint.tensors.read(f"{module}.bias").dtype)
        return tensors

    def _add(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float16 and not torch.stack(tensor.aminmax()).isfinite().all():
                raise StartupError(
                    f"{name} outgrows float16. Save the model in bfloat16, and use --format compressed-tensors."
                )
        self._shards.add(tensors)

    def _copy_unused_tensors(self) -> None:
        """Copies an encoder of images or audio that Nybble does not run, for engines that do. Not MTP blocks."""
        source = self._source
        for prefix in source.model.left_out:
            stored_prefix = source.checkpoint.stored_name(prefix)
            names = [name for name in source.checkpoint.tensors if name.startswith(stored_prefix)]
            if names and not prefix.startswith(("visual.", "audio.")):
                log.warning("%s only predicts further tokens, and is left out.", prefix.rstrip("."))
                continue
            for name in names:
                self._vision_encoders.append(_vision_encoder_of(name))
                self._shards.add({name: source.checkpoint.tensors.read(name)})

    def _config(self) -> dict[str, Any]:
        config = read_json(self._source.folder / "config.json")
        for section in filter(None, (config, config.get("text_config"))):
            section.pop("quantization_config", None)
        if not any(self._folder.glob("*.py")):  # Code is never downloaded, and other engines would look for it.
            config.pop("auto_map", None)
        # transformers renames the decoder of Nemotron, and that of a vision model which it loads for text alone.
        modules = self._float_modules + [
            re.sub(r"^.*\.layers\.", "model.layers.", each) for each in self._float_modules
        ]
        in_floats = (list(dict.fromkeys(names)) for names in (modules, self._vision_encoders))
        return config | {"quantization_config": self._format.config_for(self._scheme, *in_floats)}


def _as_stored(matrices: list[Matrix], weights: Sequence[Weight]) -> Weight:
    """Joins a module's matrices in their stored order: one after another, or interleaved block by block."""
    blocks = matrices[0].fused.blocks if matrices[0].fused and len(matrices) > 1 else 1
    runs = [(weight, weight.outputs // blocks) for weight in weights]
    return join([each.cut_outputs((at * run, (at + 1) * run)) for at in range(blocks) for each, run in runs])


def _vision_encoder_of(name: str) -> str:
    """The prefix that a vision encoder's tensors share, such as visual or model.vision_model."""
    return ".".join(name.split(".")[: 2 if name.startswith("model.") else 1])
