"""The options of speculative decoding: --speculative-config, with vLLM's keys."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import replace

_Length = Annotated[int, Meta(ge=1, le=1024)]
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]

_NGRAM_NAMES = "ngram", "[ngram]", "ngram_gpu"
# The keys that only some methods take.
_KEYS_OF = {
    "ngram": ("prompt_lookup_max", "prompt_lookup_min"),
    "mtp": ("quantization", "max_model_len"),
    "eagle3": ("revision", "quantization", "max_model_len"),
    "draft_model": ("revision", "quantization", "max_model_len"),
}


class SpeculativeConfig(Struct, frozen=True, kw_only=True):
    """How draft tokens are proposed: by n-gram prompt lookup, by an MTP or EAGLE-3 head, or by a draft model."""

    method: str | None = None  # Once read: one of `_KEYS_OF`, or none, or None if nothing was asked for.
    model: Annotated[str, Meta(min_length=1)] | None = None  # An unset shell variable must not mean n-grams.
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    disable_by_batch_size: _Count | None = None
    prompt_lookup_max: _Length | None = None
    prompt_lookup_min: _Length | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: _Count | None = None

    @property
    def is_asked(self) -> bool:
        return self.method not in (None, "none")


def read_speculation(config: Mapping[str, Any], main_model: str) -> SpeculativeConfig:
    """Checks the keys and resolves the method, or raises ValueError. `model` stays only if it names one."""
    given = {key: value for key, value in config.items() if value is not None}
    try:
        asked = convert(given, SpeculativeConfig)
    except ValidationError as error:
        raise ValueError(f"in --speculative-config, {error}") from None
    if not given:
        return asked
    model = None if asked.model in _NGRAM_NAMES else asked.model
    method = (asked.method or ("draft_model" if model else "ngram")).lower()
    # vLLM has a name for each family's MTP, such as deepseek_mtp, and SGLang calls it nextn.
    method = "ngram" if method in _NGRAM_NAMES else "mtp" if method.endswith(("_mtp", "nextn")) else method
    if method == "mtp" and model == main_model:  # That is where the head is, and vLLM's users may say so.
        model = None
    if method == "none" or asked.num_speculative_tokens == 0:
        return SpeculativeConfig(method="none")
    if method not in _KEYS_OF:
        raise ValueError(
            f"speculating by {method} is not supported. Use the method ngram, which needs no model; mtp, if the "
            "checkpoint has such a head; eagle3, with a head that was trained for it; draft_model, with a small model "
            "that has the same tokenizer; or none"
        )
    if unknown := sorted(given.keys() - (keys := SpeculativeConfig.__struct_fields__)):
        raise ValueError(f"--speculative-config has no key {unknown[0]}. Its keys are {', '.join(keys)}")
    if method == "draft_model" and not model:
        raise ValueError("speculating by draft_model needs a small model with the same tokenizer. Give it as `model`")
    if method == "eagle3" and not model:
        raise ValueError("speculating by eagle3 needs a head that was trained for the main model. Give it as `model`")
    if method in ("ngram", "mtp") and model:
        raise ValueError(
            f"speculating by {method} uses no model, but {model} is given. Leave out the method or the model"
        )
    if foreign := [key for keys in _KEYS_OF.values() for key in keys if key in given and key not in _KEYS_OF[method]]:
        raise ValueError(f"{foreign[0]} is not for speculating by {method}. Leave it out")
    if asked.prompt_lookup_max and (asked.prompt_lookup_min or 1) > asked.prompt_lookup_max:
        raise ValueError("prompt_lookup_min is above prompt_lookup_max. Lower it")
    return replace(asked, method=method, model=model)
