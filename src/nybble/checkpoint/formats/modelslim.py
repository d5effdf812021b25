"""Ascend's ModelSlim: W8A8, static or dynamic, and W8A16. A file beside config.json gives each tensor's kind.

All store signed bytes as [outputs, inputs]. Smoothing may shift activations, which gives norms and matrices a bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from nybble.checkpoint.formats.base import Encoding, GroupSize, QuantizedFormat, Role, unsupported
from nybble.checkpoint.formats.scaled import ScaleGrid, SignedBytes
from nybble.checkpoint.tensors import FLOATS, Tensors
from nybble.core.config_sections import Section
from nybble.core.devices import Span
from nybble.core.specs import MatrixSlice, WeightSpec
from nybble.core.weights import Weight

_FLOAT, _WEIGHT_ONLY = "FLOAT", "W8A16"
_STATIC = "W8A8", "W8A8_MIX"  # A mixed module has the tensors of both static and dynamic.
_KINDS = _FLOAT, _WEIGHT_ONLY, *_STATIC, "W8A8_DYNAMIC"
_NORM_COPIES = "norm.module.weight", "norm.module.bias"
# How activations are rounded, rotations that are folded into the weights, and the settings of the calibration.
_HARMLESS_KEYS = """
    quant_method version fa_quant_type kv_cache_type kv_quant_type reduce_quant_type is_rot_used optional
    a_bit act_method anti_method co_sparse dev_id dev_type disable_last_linear disable_level disable_names do_smooth
    fraction is_dynamic is_lowbit mm_tensor open_outlier pdmix pr sigma_factor use_kvcache_quant use_sigma w_bit w_sym
"""

_INPUT_SCALE = ScaleGrid(name="input_scale")
_INPUT_OFFSET = ScaleGrid(name="input_offset", dtypes=(*FLOATS, "I8", "I32"))
_QUANT_BIAS = ScaleGrid(1, name="quant_bias", dtypes=("I32",))
_DEQ_SCALE = ScaleGrid(1, name="deq_scale", dtypes=("F32", "I64"))


def _read_deq_scale(tensors: Tensors, module: str, rows: Span) -> Tensor:
    """The input's scale times each output's, as [rows, 1]. A float16 model has a float32's bits in an int64."""
    stored = tensors.read(f"{module}.{_DEQ_SCALE.name}").reshape(-1, 1)[slice(*rows)]
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored


@dataclass(frozen=True)
class _StaticScales(ScaleGrid):
    """The scales of a static module that has them only in deq_scale."""

    def expect(self, tensors: Tensors, module: str, spec: WeightSpec) -> None:
        _DEQ_SCALE.expect(tensors, module, spec)

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, rows: Span, dtype: torch.dtype) -> Tensor:
        return _read_deq_scale(tensors, module, rows) / _INPUT_SCALE.read(tensors, module, spec, rows, dtype)


@dataclass(frozen=True)
class _Bytes(SignedBytes):
    """weight = (codes - weight_offset) * weight_scale. Only W8A16 may have offsets other than 0."""

    kind: str = _WEIGHT_ONLY

    def __str__(self) -> str:
        return f"{self.kind}, {self.grid}"

    @property
    def includes_bias(self) -> bool:
        return self.kind in _STATIC

    @property
    def _zeros(self) -> ScaleGrid:
        return ScaleGrid(1, self.grid.inputs, "weight_offset", (*FLOATS, "I8", "I32"))

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = self.usual_spec(inputs, outputs)
        tensors.expect(f"{module}.weight", [self.stored_type], (outputs, inputs))
        grids = [self.grid, *((_INPUT_SCALE, _INPUT_OFFSET, _QUANT_BIAS, _DEQ_SCALE) if self.kind in _STATIC else ())]
        if not self.is_symmetric or f"{module}.weight_offset" in tensors:
            grids.append(self._zeros)
        for grid in grids:
            grid.expect(tensors, module, spec)
        return spec

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        if (name := f"{module}.weight_offset") in tensors:
            offsets = tensors.read_floats(name)
            if (offsets if self.is_symmetric else offsets.frac()).any():
                fault = "are not 0" if self.is_symmetric else "are not whole numbers"
                raise unsupported(f"ModelSlim's {self.kind} with offsets that {fault}, as in {tensors.header(name)},")
        weight = super().read(tensors, module, spec, part)
        if self.includes_bias and f"{module}.bias" not in tensors:
            return replace(weight, bias=self._unfold_bias(tensors, module, spec, part))
        return weight

    def _unfold_bias(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Tensor | None:
        """quant_bias is the bias in steps of deq_scale, less what the input's offset adds to the integer product."""
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in self._read_rows(tensors, module, part).split(64)])
        offset, folded = (
            grid.read(tensors, module, spec, part.outputs, torch.float32).flatten()
            for grid in (_INPUT_OFFSET, _QUANT_BIAS)
        )
        steps = folded + (sums * offset).round()
        return steps * _read_deq_scale(tensors, module, part.outputs).flatten() if steps.any() else None


class _Config(Section, frozen=True, kw_only=True):
    model_quant_type: str | None = None
    group_size: GroupSize | None = None

    harmless_keys: ClassVar[frozenset[str]] = frozenset(_HARMLESS_KEYS.split())

    def is_harmless(self, key: str, value: Any) -> bool:
        """A key with a dot is a tensor's name, and every tensor is checked by itself."""
        return "." in key or key in self.harmless_keys


class ModelSlim(QuantizedFormat):
    name = "ascend"
    title = "ModelSlim"
    flag_values = ("ascend",)
    marks = "weight_offset", "deq_scale"
    side_file = "quant_model_description*.json"
    adds_biases = True
    passed_over = (
        *(".kv_cache_scale", ".kv_cache_offset", *_NORM_COPIES),
        *(f".fa_{of}.{what}" for of in "qkv" for what in ("scale", "offset")),
    )
    config: _Config

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        listed = {key.removesuffix(".weight"): kind for key, kind in settings.items() if key.endswith(".weight")}
        self._kinds = {module: kind for module, kind in listed.items() if not module.endswith("norm.module")}
        used = [*self._kinds.values(), *filter(None, [config.model_quant_type])]
        if not used:
            raise msgspec.ValidationError("it gives no tensor's kind")
        if other := next((repr(kind) for kind in used if kind not in _KINDS), None):
            raise unsupported(f"ModelSlim's {other}, unlike its {', '.join(_KINDS[1:])},")
        self._usual = config.model_quant_type or next((kind for kind in used if kind != _FLOAT), _FLOAT)
        rounds_cache = any(settings.get(key) for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"))
        self.quantizes_activations = rounds_cache or any(kind not in (_FLOAT, _WEIGHT_ONLY) for kind in used)
        self._use(filter(None, map(self._usual_encoding, dict.fromkeys(used))))

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        listed = (self._kinds[name] for name in names if name in self._kinds)
        return self._usual_encoding(next(listed, self._usual if role == "projection" else _FLOAT))

    def find_encoding(
        self, tensors: Tensors, module: str, inputs: int, outputs: int
    ) -> tuple[Encoding, WeightSpec] | None:
        """The description gives the kind. The scales give the groups, which early descriptions leave out."""
        is_quantized = tensors.header(f"{module}.weight").dtype == SignedBytes.stored_type
        if (kind := self._kinds.get(module, self._usual if is_quantized else _FLOAT)) == _FLOAT:
            return None
        if kind in _STATIC and f"{module}.weight_scale" not in tensors:
            grid: ScaleGrid = _StaticScales(1)
        else:
            shape = tensors.header(f"{module}.weight_scale").shape
            grid = ScaleGrid(1, inputs // shape[1] if len(shape) > 1 and shape[1] > 1 else 0)
        encoding = _Bytes(grid, is_symmetric=kind != _WEIGHT_ONLY, kind=kind)
        return encoding, encoding.describe(tensors, module, inputs, outputs)

    def check_tensors(self, tensors: Tensors) -> None:
        """Some versions store a smoothed norm twice. If the two differ, nothing says which one a matrix follows."""
        for name in tensors:
            if name.endswith(_NORM_COPIES):
                own, header = name.replace("norm.module.", "norm."), tensors.header(name)
                tensors.expect(name, FLOATS, header.shape)
                if own not in tensors or not tensors.read_floats(own).equal(tensors.read_floats(name)):
                    raise unsupported(f"Tensor {header} is no copy of {own}. That early layout of ModelSlim's")

    def _usual_encoding(self, kind: str) -> Encoding | None:
        grid = ScaleGrid(1, 0 if kind in _STATIC else max(self.config.group_size or 0, 0))
        return None if kind == _FLOAT else _Bytes(grid, is_symmetric=kind != _WEIGHT_ONLY, kind=kind)
