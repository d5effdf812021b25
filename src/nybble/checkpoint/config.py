"""Reads a checkpoint's JSON files, and brings the variants of config.json that transformers has written to one form."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from nybble.core.errors import StartupError
from nybble.core.multimodal import MediaKind
from nybble.core.specs import FloatType

LFS_SIGNATURE = b"version https://git-lfs"
USUAL_LAYOUT = (
    "Use a repository that also has the Hugging Face layout (config.json and model*.safetensors), or a GGUF, or "
    "convert this one with transformers' script for the family."
)
_ROPE_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section")
# transformers 4 saved these with their true tie_word_embeddings in text_config, and a false one outside.
_TIED_BY_EITHER = ("qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text")


def refuse_lfs_pointer(path: Path) -> None:
    """Refuses the few lines of text that a clone made without Git LFS holds in place of a large file."""
    with path.open("rb") as file:
        if file.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
            raise StartupError(
                f"{path} is a Git LFS pointer, not the file itself. "
                f"Install git-lfs and run `git lfs pull` in {path.parent}, or give the model's hub name."
            )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read a file into a refusal that names it."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:  # The file is not to blame.
            raise
        raise StartupError(
            f"Cannot read {path}: {error.strerror or error}. Check the file's permissions, or download it again."
        ) from error


def read_whole(path: Path) -> bytes:
    with reading(path):
        refuse_lfs_pointer(path)
        return path.read_bytes()


def read_any_json(path: Path) -> Any:
    content = read_whole(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    content = read_any_json(path)
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object, in braces. Correct it, or download it again.")
    return content


def read_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json, with `text_config` flattened into it and --hf-overrides applied."""
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(f"{folder} has no config.json. {_where_to_look(folder)}")
    config, overrides = (_with_ropes_apart(_flattened(each)) for each in (read_json(path), overrides))
    if overrides.get("architectures"):  # The user has chosen the family, which the file's model type would contradict.
        config.pop("model_type", None)
    return _merged(config, overrides) | _overridden_rope(config, overrides)


def read_nested_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json as transformers takes it. As in `read_config`, overrides reach into `text_config`."""
    config = read_json(folder / "config.json")
    if overrides.get("architectures"):
        config.pop("model_type", None)
    if isinstance(nested := config.get("text_config"), dict):
        own = {key: value for key, value in _flattened(overrides).items() if key not in ("architectures", "model_type")}
        config["text_config"] = _patched(nested, own)
    return _patched(config, overrides)


def _patched(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    patched = _merged(config, overrides)
    if rope := _overridden_rope(config, overrides):
        patched = {key: value for key, value in (patched | rope).items() if key != "rope_scaling"}
    return patched


def read_processor_config(folder: Path, kind: MediaKind) -> dict[str, Any] | None:
    """Returns the image or video processor's config, from wherever transformers kept it. Video falls back on images."""
    combined = read_json(folder / "processor_config.json") if (folder / "processor_config.json").exists() else {}
    own_file = folder / ("preprocessor_config.json" if kind == "image" else "video_preprocessor_config.json")
    if isinstance(nested := combined.get(f"{kind}_processor"), dict):
        return nested
    if own_file.exists():
        return read_json(own_file)
    return read_processor_config(folder, "image") if kind == "video" else None


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Lifts the keys of a vision model's `text_config` to the top level, where some of them may already be."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    flat = {key: value for key, value in config.items() if key != "text_config"}
    nested = {"text_model_type" if key == "model_type" else key: value for key, value in nested.items()}
    for key in "rope_scaling", "rope_parameters", "quantization_config":  # No key of an outer copy goes unnoticed.
        if isinstance(flat.get(key), dict) and isinstance(nested.get(key), dict):
            outer = {name: value for name, value in flat[key].items() if name not in ("type", "rope_type")}
            nested[key] = outer | nested[key]
    outer_wins = {"architectures", *(key for key, value in nested.items() if value is None)}
    outer_wins |= {key for key in ("tie_word_embeddings", "eos_token_id") if flat.get(key)}
    if flat.get("tie_word_embeddings") is False and flat.get("model_type") not in _TIED_BY_EITHER:
        outer_wins.add("tie_word_embeddings")
    return flat | nested | {key: flat[key] for key in outer_wins & flat.keys()}


def _with_ropes_apart(config: dict[str, Any]) -> dict[str, Any]:
    """Splits `rope_parameters` that are given by layer type. Full attention's keep that key, and take overrides."""
    by_type = config.get("rope_parameters")
    if not isinstance(by_type, dict):
        return config
    keys = {"full_attention": "rope_parameters", "sliding_attention": "rope_sliding_parameters"}
    if not (apart := {key: by_type[kind] for kind, key in keys.items() if kind in by_type}):
        return config
    beside = {key: value for key, value in by_type.items() if key not in keys}
    if beside and isinstance(full := apart.get("rope_parameters", {}), dict):
        apart["rope_parameters"] = beside | full
    return {key: value for key, value in config.items() if key != "rope_parameters"} | apart


def _where_to_look(folder: Path) -> str:
    if nearby := sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]):
        return f"Did you mean {nearby[0].parent}?"
    if (folder / "adapter_config.json").exists():
        return "It holds an adapter. Give its base model here, and the adapter as --lora-modules name=path."
    if (folder / "params.json").exists():
        return f"Its params.json is Mistral's or Meta's own layout. {USUAL_LAYOUT}"
    return "Give a model in the Hugging Face layout, with config.json and safetensors weights, or a GGUF file."


def _overridden_rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The RoPE keys after overrides, which must win whether each side says `rope_scaling` or `rope_parameters`."""
    stored = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = overrides.get("rope_scaling", overrides.get("rope_parameters", {}))
    is_well_formed = isinstance(stored, dict) and isinstance(given, dict | None)  # If not, the model's config says so.
    if not overrides.keys() & {"rope_scaling", "rope_parameters", "rope_theta"} or not is_well_formed:
        return {}
    if given is None or given.keys() & {"type", "rope_type"}:  # Another kind of scaling keeps the base and the axes.
        stored = _picked(stored, _ROPE_BASE_KEYS)
    base, theta = _picked(config.get("rope_parameters"), _ROPE_BASE_KEYS), _picked(overrides, ("rope_theta",))
    return {"rope_scaling": None, "rope_parameters": base | stored | theta | (given or {})}


def _picked(settings: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings} if isinstance(settings, dict) else {}


def _merged(base: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in patch.items():
        both_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if both_nested else value
    return result


def declared_float_type(config: dict[str, Any]) -> FloatType:
    declared = config.get("dtype") or config.get("torch_dtype")
    return next((name for name in get_args(FloatType) if name == declared), "bfloat16")
