"""Reads the sentence-transformers files of an embedding model or cross-encoder, from that library's versions 2 to 6."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from nybble.checkpoint.config import read_any_json, read_json
from nybble.core.errors import StartupError
from nybble.core.pooling import Method, Similarity, TextRules

MODULES_FILE = "modules.json"

Parsed = TypeVar("Parsed")

Size = Annotated[int, Meta(ge=1, lt=2**31)]
StoredMethod = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older files have a switch for each method. This is the order in which their vectors are joined.
_SWITCHES: dict[str, Method] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
# Each of these would change the tokens or the model.
_UNSUPPORTED_KEYS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class PipelineModule(Struct, frozen=True):
    """An entry of modules.json: the transformer, or a step after it, such as pooling."""

    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w-]*)?\Z")] = ""  # A folder directly in the model's.

    @property
    def kind(self) -> str:
        """The module's class name. That of sentence-transformers' own classes loses its package, which has varied."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_modules(folder: Path) -> list[PipelineModule]:
    path = folder / MODULES_FILE
    return _read_as(path, list[PipelineModule]) if path.exists() else []


def _read_as(path: Path, kind: type[Parsed]) -> Parsed:
    return convert(read_any_json(path), kind, str(path))


def convert(content: Any, kind: type[Parsed], source: str) -> Parsed:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise unsupported(f"{source} is not usable: {error}.") from None


def unsupported(cause: str) -> StartupError:
    return StartupError(f"{cause} If the file was changed, restore it. Otherwise choose another model.")


class _AfterPooling(Struct, frozen=True, kw_only=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class DenseConfig(_AfterPooling, frozen=True, kw_only=True):
    """The config.json of a Dense module, which is a linear layer after the pooling."""

    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LogitScoreConfig(Struct):
    true_token_id: int
    false_token_id: int | None = None


class _PoolingConfig(Struct):
    pooling_mode: StoredMethod | Annotated[list[StoredMethod], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _TransformerConfig(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _ModelConfig(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal[Similarity, "dot_product"] | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class _Activation(Struct):
    activation_fn: str | None = None


class _CrossEncoderKeys(Struct):
    """The keys of config.json in which older cross-encoders name their activation."""

    sentence_transformers: _Activation = field(default_factory=_Activation)
    sbert_ce_default_activation_function: str | None = None


class SentenceTransformersConfig:
    """What all those files say together. A checkpoint without them gets empty or default values."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        modules = read_modules(folder)
        _check_order(folder, modules)
        own_file = folder / "config_sentence_transformers.json"
        own = _read_as(own_file, _ModelConfig) if own_file.exists() else _ModelConfig()
        last = modules[-1].kind if modules else None
        transformer = _read_transformer(folder, takes_messages=last == "LogitScore")
        older = convert(config, _CrossEncoderKeys, "config.json")
        prompts, default = {name: text or "" for name, text in own.prompts.items()}, own.default_prompt_name
        if default not in (None, *prompts):
            raise unsupported(f"{own_file} names the default prompt {default!r}, and has no such prompt.")
        files = {module: folder / module.path / "config.json" for module in modules[1:]}
        for module, file in files.items():
            if module.kind == "Normalize" and file.exists():
                _read_as(file, _AfterPooling)

        self.methods: list[Method] = []
        self.score_tokens: list[int] = []  # A reranker's score is the first one's logit, less the second one's.
        if last == "LogitScore":
            score = _read_as(files[modules[1]], _LogitScoreConfig)
            self.score_tokens = [id for id in (score.true_token_id, score.false_token_id) if id is not None]
        elif files:
            self.methods = _read_methods(files[modules[1]], has_prompts=any(prompts.values()))
        self.dense = {module.path: _read_dense(file) for module, file in files.items() if module.kind == "Dense"}
        self.normalizes = any(module.kind == "Normalize" for module in modules)
        self.longest = transformer.max_seq_length or (_tokenizers_limit(folder) if modules else None)  # In tokens.
        self.text = TextRules(
            lower_case=transformer.do_lower_case, prompts=prompts, default_prompt=prompts[default] if default else ""
        )
        similarity = own.similarity_fn_name or "cosine"
        self.similarity: Similarity = "dot" if similarity == "dot_product" else similarity
        self.dimensions = own.truncate_dim
        in_config = older.sentence_transformers.activation_fn or older.sbert_ce_default_activation_function
        self.activation = own.activation_fn or in_config  # A cross-encoder's.


def torch_class(path: str) -> str:
    """Shortens torch.nn.modules.activation.Tanh to Tanh. A class of any other package keeps its full name."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _check_order(folder: Path, modules: list[PipelineModule]) -> None:
    kinds = ", ".join(module.kind for module in modules)
    if modules and not re.fullmatch(r"Transformer(, Pooling(, Dense)*(, Normalize)?|, LogitScore)?", kinds):
        raise unsupported(
            f"{folder / MODULES_FILE} lists {kinds}. Nybble runs a Transformer, then Pooling, any Dense modules and "
            "Normalize, in that order, or else only LogitScore."
        )
    if any(bool(module.path) == (module.kind == "Transformer") for module in modules if module.kind != "Normalize"):
        raise unsupported(f"{folder / MODULES_FILE} must keep the Transformer, and only that, in the model's folder.")


def _read_transformer(folder: Path, *, takes_messages: bool) -> _TransformerConfig:
    for file in (folder / name for name in _TRANSFORMER_FILES):
        if file.exists():
            stored = read_json(file)
            if key := next(filter(stored.get, _UNSUPPORTED_KEYS), None):
                raise unsupported(f"{file} sets {key}, which Nybble does not support.")
            config = convert(stored, _TransformerConfig, str(file))
            if "message" in config.modality_config and not takes_messages:
                raise StartupError(
                    f"{file} has 'message' in its modality_config, so texts should pass through the chat template, "
                    "which Nybble does not do by itself. Remove that entry, and send each text as `messages`."
                )
            return config
    return _TransformerConfig()


def _read_methods(file: Path, *, has_prompts: bool) -> list[Method]:
    stored = read_json(file)
    config = convert(stored, _PoolingConfig, str(file))
    if has_prompts and not config.include_prompt:
        raise unsupported(f"{file} sets include_prompt to false, and Nybble cannot leave a prompt out of the pooling.")
    if config.pooling_mode is None:
        return [method for switch, method in _SWITCHES.items() if stored.get(switch)] or ["mean"]
    return [*config.pooling_mode] if isinstance(config.pooling_mode, list) else [config.pooling_mode]


def _read_dense(file: Path) -> DenseConfig:
    config = _read_as(file, DenseConfig)
    if config.use_residual:
        raise unsupported(f"{file} sets use_residual, which Nybble does not support.")
    return config


def _tokenizers_limit(folder: Path) -> int | None:
    """The tokenizer's model_max_length, where newer versions keep max_seq_length. It is huge if there is no limit."""
    file = folder / "tokenizer_config.json"
    limit = read_json(file).get("model_max_length") if file.exists() else None
    return limit if isinstance(limit, int) and limit > 0 else None
