"""Reads a LoRA adapter that PEFT has saved. Each key and tensor that bears on the answers is applied or refused."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from msgspec import Meta, Struct, ValidationError, convert
from safetensors import SafetensorError, deserialize
from torch import Tensor

from nybble.checkpoint.config import read_json, read_whole
from nybble.checkpoint.files import fetch_file, locate
from nybble.checkpoint.folds import FoldedScales
from nybble.checkpoint.gguf.names import is_gguf
from nybble.checkpoint.tensors import FLOATS
from nybble.core.adapters import LoraWeights
from nybble.core.errors import StartupError
from nybble.core.specs import Targets

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Merge it into the model with PEFT's merge_and_unload(), and serve the result"

Rank = Annotated[int, Meta(ge=1)]
Modules = str | list[str] | None  # A pattern for the whole name, or its possible endings.
Value = TypeVar("Value")

# Keys that only describe the adapter or its training. PEFT too turns fan_in_fan_out off for a linear layer. The last
# line is from Axolotl and ms-swift.
_HARMLESS = """auto_mapping task_type inference_mode runtime_config lora_dropout fan_in_fan_out layers_pattern
megatron_config megatron_core qalora_group_size ensure_weight_tying merge_weights
astra_config corda_config eva_config loftq_config lora_ga_config monteclora_config velora_config
mora_type nvfp4_merge_aware lora_dtype lorap_lr_ratio lorap_emb_lr"""
# A trainer's notes to itself, as unsloth_training_method, and a library's version. PEFT loads adapters without them.
_NOTE = re.compile(r"(unsloth|axolotl|llama_?factory|trl)_\w+|\w+_version|_name_or_path|_commit_hash")
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "updates of experts or other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_mora": "MoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# Initializations that leave the base model's weights as they are. Others, such as PiSSA, subtract from them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

Fit = Callable[[str], FoldedScales]  # From a matrix's name to the scales for its update.

# Only the training of VeLoRA and MonteCLoRA reads these.
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# Each version of transformers has put a vision model's decoder somewhere else.
_IN_DECODER = re.compile(r"(?:(?:model|language_model|text_model|backbone)\.)*(?P<own>layers\.(?P<layer>\d+)\..+)")
_ENCODERS = {
    r"(^|\.)(visual|vision_\w+|embed_vision|connector|multi_modal_projector|mm_projector)\.": "the vision encoder",
    r"(^|\.)(audio_tower|embed_audio)\.": "the audio encoder",
}
_PARTS = _ENCODERS | {
    r"(^|\.)(embed_tokens\w*|per_layer_model_projection|lm_head)\b": "the embedding or the output head",
    r"\.(experts|shared_expert|shared_expert_gate|block_sparse_moe|gate|router)\b": "experts or their router",
    r"\.kv_b_proj\b": "the matrix that latent attention folds into its queries",
}
_OTHER_BASE = "It was made for another model: see base_model_name_or_path in its " + CONFIG_FILE
_LARGEST = torch.finfo(torch.float16).max  # Slots may be of that type.


class PeftConfig(Struct, frozen=True, kw_only=True):
    """The keys of adapter_config.json that plain LoRA and rsLoRA need."""

    peft_type: str = "LORA"
    base_model_name_or_path: str = ""
    revision: str | None = None  # Of that model.
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: Modules = None
    exclude_modules: Modules = None
    layers_to_transform: int | list[int] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True

    def __post_init__(self) -> None:
        given = self.target_modules, self.exclude_modules
        for pattern in *self.rank_pattern, *self.alpha_pattern, *(each for each in given if isinstance(each, str)):
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str, layer: int) -> bool:
        if self.exclude_modules and _names(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == "all-linear":
            return True
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        is_listed = isinstance(self.target_modules, list) and module in self.target_modules  # In full, in any layer.
        return is_listed or (_names(self.target_modules, module) and layer in (layers or [layer]))


def read_updates(
    source: str, targets: Targets, fit_for: Callable[[PeftConfig, int], Fit | None], download_dir: str | None
) -> dict[str, LoraWeights]:
    """Reads the LoRA matrices of `source`, a folder or a hub name. The files are not needed afterwards.

    `fit_for` takes the config and the time when it was saved, and says how each update must be scaled.
    """
    if is_gguf(source) or (files := locate(source, download_dir=download_dir)).gguf:
        raise StartupError("It is a GGUF. Give the folder or hub name of the adapter in PEFT's format.")
    folder = Path(files.folder)
    config = _read_peft_config(folder)
    fetch_file(files, WEIGHTS_FILE, download_dir)
    pairs: defaultdict[str, dict[str, _Stored]] = defaultdict(dict)
    for tensor, entry in _without_untrained_encoders(_read_file(folder)):
        name, module, side = _place(tensor, config, targets)
        if side in pairs[name]:
            raise StartupError(f"It updates {module} twice, also as {pairs[name][side].module}. Save it again.")
        pairs[name][side] = _Stored(module, _floats(tensor, entry))
    if not pairs:
        raise StartupError(f"Its {WEIGHTS_FILE} holds no tensors. Save it again, from a model that is not sharded.")
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for name, pair in sorted(pairs.items()):
        inputs, matrices = targets[name]
        if not matrices:  # The model never computes with that module.
            continue
        down, up = _factors(pair, config, next(iter(matrices.values())).outputs, inputs)
        for matrix, rows in matrices.items():
            if matrix in factors:
                raise StartupError(f"It updates {matrix} twice, alone and in a fused module. Save it again.")
            factors[matrix] = down, up[:, rows.indices()]
    fit = fit_for(config, (folder / CONFIG_FILE).stat().st_mtime_ns)  # Last, since it may read two models.
    return {matrix: _update(matrix, *pair, fit(matrix) if fit else None) for matrix, pair in factors.items()}


def _read_peft_config(folder: Path) -> PeftConfig:
    path = folder / CONFIG_FILE
    if not path.is_file():
        nearby = sorted(folder.glob(f"*/{CONFIG_FILE}"))
        remedy = f"Did you mean {nearby[0].parent}?" if nearby else "Give a folder that PEFT's save_pretrained() wrote."
        raise StartupError(f"{folder} has no {CONFIG_FILE}. {remedy}")
    values = {key: value for key, value in read_json(path).items() if value is not None}
    _refuse_variants(values)
    try:
        return convert(values, PeftConfig)
    except ValidationError as error:
        raise StartupError(f"{path} is invalid: {error}. Correct it, or save the adapter again.") from None


def _refuse_variants(values: Mapping[str, Any]) -> None:
    """Refuses all that is not plain LoRA. An unknown key may change the answers, so it counts unless it is off."""
    if (kind := values.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"Its peft_type is {kind}, and only LORA is supported. {MERGE}.")
    if (bias := values.get("bias", "none")) != "none":
        raise StartupError(f"It has trained biases (bias is {bias!r}), which are not supported. {MERGE}.")
    if (start := values.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise StartupError(
            f"Its init_lora_weights is {start!r}, so it was trained on changed base weights. Save it with PEFT's "
            "path_initial_model_for_weight_conversion; or if this model has those weights, set the key to true."
        )
    for key, value in values.items():
        if value and key in _VARIANTS:
            raise StartupError(f"It needs {_VARIANTS[key]} ({key} in {CONFIG_FILE}), which is not supported. {MERGE}.")
        if value and key not in (*PeftConfig.__struct_fields__, *_HARMLESS.split()) and not _NOTE.fullmatch(key):
            raise StartupError(
                f"Its {CONFIG_FILE} sets {key}, which is not supported. {MERGE}; or if the key only concerns training, "
                "delete it."
            )


def _by_pattern(patterns: Mapping[str, Value], module: str, default: Value) -> Value:
    """Looks a module up in `rank_pattern` or `alpha_pattern`. As in PEFT, the first to match its name's end wins."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _names(modules: str | list[str], module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return f".{module}".endswith(tuple(f".{ending}" for ending in modules))


class _Stored(NamedTuple):
    module: str  # As the file and its config spell it.
    values: Tensor


def _read_file(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    """Reads all the tensors. The file is not mapped, since it may be rewritten while the server runs."""
    path = folder / WEIGHTS_FILE
    if not path.is_file():
        raise StartupError(
            f"It has no {WEIGHTS_FILE}. An adapter_model.bin is a pickle, which can run code and is never read: "
            "load the adapter in PEFT, and call save_pretrained() to convert it."
        )
    if (folder / "new_embeddings.safetensors").exists():
        raise StartupError(f"It adds tokens (new_embeddings.safetensors), which is not supported. {MERGE}.")
    try:
        tensors = deserialize(read_whole(path))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({error}). Download or save it again.") from error
    return sorted((each for each in tensors if not _FOR_TRAINING.search(each[0])), key=lambda named: named[0])


def _without_untrained_encoders(tensors: list[tuple[str, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    """Leaves out the pairs in an encoder whose B is still zero, and which so change nothing.

    A name such as q_proj matches an encoder's modules too, and training on text never reaches those.
    """
    untrained = tuple(
        name.removesuffix("B.weight")
        for name, entry in tensors
        if name.endswith(".lora_B.weight")
        and any(re.search(pattern, name) for pattern in _ENCODERS)
        and not entry["data"].strip(b"\0")
    )
    return [(name, entry) for name, entry in tensors if not name.startswith(untrained)]


def _place(tensor: str, config: PeftConfig, targets: Targets) -> tuple[str, str, str]:
    """Finds the module that a tensor updates, by our name and by the file's, and whether the tensor is A or B."""
    stored = _TENSOR.fullmatch(tensor)
    inner = stored and _IN_DECODER.fullmatch(stored["module"])
    if not stored or not inner or (name := f"model.{inner['own']}") not in targets:
        if part := next((part for pattern, part in _PARTS.items() if re.search(pattern, tensor)), None):
            raise StartupError(f"It changes {part} ({tensor}), which is not supported. {MERGE}.")
        if not stored:
            raise StartupError(f"Its tensor {tensor} is neither a lora_A.weight nor a lora_B.weight. {MERGE}.")
        raise StartupError(f"The model has no {stored['module']} to update. {_OTHER_BASE}.")
    if not config.targets(stored["module"], int(inner["layer"])):
        raise StartupError(
            f"It has tensors for {stored['module']}, which target_modules, exclude_modules or layers_to_transform "
            f"leaves out. Restore the {CONFIG_FILE} that was saved with it."
        )
    return name, stored["module"], stored["side"]


def _floats(tensor: str, entry: Mapping[str, Any]) -> Tensor:
    if entry["dtype"] not in FLOATS or not entry["data"] or len(entry["shape"]) != 2:
        raise StartupError(
            f"Its tensor {tensor} is {entry['dtype']} of shape {entry['shape']}, and not a matrix of "
            f"{', '.join(FLOATS)}. Save it again, from a model that is not sharded."
        )
    return torch.frombuffer(entry["data"], dtype=getattr(torch, FLOATS[entry["dtype"]])).view(entry["shape"]).float()


def _factors(pair: Mapping[str, _Stored], config: PeftConfig, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Checks a module's A and B. Returns A, and B transposed and multiplied by LoRA's scale."""
    module = next(iter(pair.values())).module
    if len(pair) < 2:
        raise StartupError(f"It has only one of lora_A and lora_B for {module}. Save it again.")
    a, b, rank = pair["A"].values, pair["B"].values, config.rank(module)
    if (len(b), a.shape[1]) != (outputs, inputs):
        raise StartupError(
            f"Its update of {module} is {len(b)} by {a.shape[1]}, but the model's matrix is {outputs} by {inputs}. "
            f"{_OTHER_BASE}."
        )
    if (len(a), b.shape[1]) != (rank, rank):
        raise StartupError(
            f"Its {CONFIG_FILE} gives {module} the rank {rank}, but the tensors have {len(a)} and {b.shape[1]}. "
            "Restore the file that was saved with them."
        )
    return a, b.T * config.scale(module)


def _update(matrix: str, down: Tensor, up: Tensor, scales: FoldedScales | None) -> LoraWeights:
    if scales:
        down, up = down * scales.inputs, up * scales.outputs
    if not all(each.abs().max() <= _LARGEST for each in (down, up)):
        raise StartupError(
            f"Its update of {matrix} has values that are not finite, or past {_LARGEST:.0f}. Its training has "
            "diverged: use an earlier checkpoint."
        )
    return LoraWeights(len(down), *(bytearray(each.numpy().tobytes()) for each in (down, up)))
