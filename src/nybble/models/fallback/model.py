"""A model that is compiled from transformers' code, as the planner and the runner see it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import transformers
from torch import nn

from nybble.core.errors import StartupError, first_line
from nybble.layers.base import Layer
from nybble.models.base import Model, Task
from nybble.models.config import ModelConfig
from nybble.models.fallback.check import check
from nybble.models.fallback.graph import UnsupportedError
from nybble.models.fallback.layers import TorchOperations
from nybble.models.fallback.lowering import EMBEDDING, HEAD, Lowering
from nybble.models.fallback.names import Translator
from nybble.models.fallback.pretrained import build_pretrained, find_class, first_names, keys_read
from nybble.models.fallback.program import Program, schedule
from nybble.models.fallback.sharding import shard
from nybble.models.fallback.tokenwise import LengthError, find_token_axes
from nybble.models.fallback.tracer import trace

_SHORT_TRACE = 7  # Tokens. A prime, so that no part of them is a multiple of them.
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length"
_USUAL_CONTEXT = 2048  # If a config states none.


class TransformersConfig(ModelConfig, frozen=True, kw_only=True):
    """What the planner needs of transformers' config. A layer is one call of attention."""

    remarks: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()

    def known_keys(self) -> Sequence[str]:
        return self.keys

    def is_harmless(self, key: str, value: Any) -> bool:
        return key in self.keys or super().is_harmless(key, value)

    def notes(self, context: int) -> list[str]:
        return list(self.remarks)

    def check_context(self, length: int) -> None:
        if length > self.max_position_embeddings:
            raise StartupError(
                f"--max-model-len {length} is past the model's own limit of {self.max_position_embeddings}. Lower it, "
                "or if the model has RoPE, raise max_position_embeddings with --hf-overrides."
            )


class TransformersModel(Model):
    model: Program
    usual_pooling = "lasttoken"

    def __init__(self, config: dict[str, Any], name: str, task: Task, asked_context: int | None) -> None:
        self._name, self.stored_task = name, task
        pretrained = build_pretrained(name, config)
        paths = {module: path for path, module in pretrained.named_modules()}
        modules = {key: each.removesuffix(".weight") for key, each in first_names(pretrained).items()}
        try:
            tables = {EMBEDDING: pretrained.get_input_embeddings(), HEAD: pretrained.get_output_embeddings()}
            owners = {own: modules[id(table.weight)] for own, table in tables.items()}  # Tied ones have the same.
        except (AttributeError, KeyError, NotImplementedError):
            raise _refusal(name, UnsupportedError("it does not have one embedding and one output head")) from None
        lowered, context, remarks = _compile(pretrained, name, owners, asked_context)
        super().__init__(
            TransformersConfig(
                vocab_size=lowered.head.vocabulary_size,
                hidden_size=lowered.hidden_states.width,
                num_hidden_layers=len(lowered.program.caches),
                max_position_embeddings=context,
                tie_word_embeddings=owners[EMBEDDING] == owners[HEAD],
                keys=tuple(sorted(keys_read(pretrained))),
                remarks=(*_remarks(pretrained, config, name), *remarks),
            )
        )
        shard(lowered.program)
        self.left_out += "mtp.", "model.mtp."
        self.leave_out_predictors(config.get("num_nextn_predict_layers") or 0)
        self.model, self.lm_head, self._hidden_states = lowered.program, lowered.head, lowered.hidden_states
        self._needed: set[str] = set()
        stored = {own: paths[table] for own, table in tables.items()}
        self.name_aliases = {own: [path] for own, path in stored.items()}  # For the lists of a quantization config.
        self.translation = Translator(pretrained, stored, self._needed, lowered.transposed)
        self._keep_what_is_used()

    @property
    def family(self) -> str:
        return f"{self._name} (transformers)"

    def _keep_what_is_used(self) -> None:
        program = self.model
        used = {each.owner for each, _ in schedule(program.instructions, program.output)}
        program.layers = {path: placed for path, placed in program.layers.items() if placed[0] in used}
        self._needed.clear()
        for path, layer in self.named_modules():
            if isinstance(layer, Layer) and layer is not program:
                self._needed.update([path], layer.vectors(path), (matrix.name for matrix in layer.matrices(path)))
        self.scratch_width = max(
            (2 * layer.width for layer, _ in program.layers.values() if isinstance(layer, TorchOperations)), default=0
        )

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """The program's layers have the paths of transformers' modules."""
        yield from super().named_modules(*args, **kwargs)
        yield from ((path, layer) for path, (layer, _) in self.model.layers.items())

    def layer_of(self, path: str) -> int:
        return self.model.layers[path][1] if path in self.model.layers else super().layer_of(path)

    def can_cut_before(self, layer: int) -> bool:
        """Only the hidden states may pass between stages, and no weight may be on both sides."""
        program, layers = self.model, self.config.num_hidden_layers
        if layer not in program.borders or program.borders[layer].width != self.config.hidden_size:
            return False
        homes: dict[Layer | None, int] = {
            each: index for path, (each, index) in program.layers.items() if each.matrices(path) or each.vectors(path)
        }
        for stage in (0, layer), (layer, layers):
            for instruction, _ in program.stage(stage):
                caches = [program.caches.index(each) for each in instruction.inputs[-1:] if each in program.caches]
                if any(index not in range(*stage) for index in [homes.get(instruction.owner, stage[0]), *caches]):
                    return False
        return True

    def pool_into(self, layers: Iterable[Layer]) -> None:
        super().pool_into(layers)
        self.left_out += "lm_head.", "score."
        self.model.output = self._hidden_states
        self._keep_what_is_used()


def build_fallback(config: dict[str, Any], asked_context: int | None) -> TransformersModel | None:
    """Compiles the model that a config.json describes, if transformers has a decoder for it."""
    found = find_class(config)
    return TransformersModel(config, *found, asked_context) if found else None


def _compile(pretrained: Any, name: str, owners: dict[str, str], asked: int | None) -> tuple[Lowering, int, list[str]]:
    """Compiles for the longest context that may be served. Returns that too, and a note if it had to be shortened."""
    text = pretrained.config.get_text_config()
    # In the trace these are causal, since only a processor's token_type_ids would mark the prompt.
    if getattr(text, "prefix_lm", False) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise _refusal(name, UnsupportedError("the tokens of its prompt attend to each other in both directions"))
    declared = next((size for key in _CONTEXT_KEYS if (size := getattr(text, key, None) or 0) > 0), _USUAL_CONTEXT)
    context, short = min(asked or declared, declared), None
    remarks: list[str] = []
    while True:
        try:
            short = short or trace(pretrained, _SHORT_TRACE)
            long = trace(pretrained, max(context, _SHORT_TRACE + 1), 2 * short.operations)
            find_token_axes(long, short)
            lowered = Lowering(long, owners[EMBEDDING], owners[HEAD])
            check(pretrained, lowered, owners, long.tokens)
            return lowered, context, remarks
        except UnsupportedError as error:
            if isinstance(error, LengthError):  # Most likely LongRoPE.
                error.longest = (getattr(text, "rope_parameters", None) or {}).get("original_max_position_embeddings")
            if asked or not error.longest or error.longest >= context:
                raise _refusal(name, error, context) from error
            context = error.longest
            remarks.append(f"The context is at most {context:,} tokens, because past that {error}.")
        except Exception as error:  # A graph of a form that was not foreseen.
            clause = f"compiling it failed ({type(error).__name__}: {first_line(error)})"
            raise _refusal(name, UnsupportedError(clause)) from error


def _refusal(name: str, error: UnsupportedError, context: int = 0) -> StartupError:
    if error.longest and error.longest < context:
        return StartupError(
            f"Past {error.longest:,} tokens, {name} cannot be served: {error}. Lower --max-model-len to that."
        )
    return StartupError(
        f"{name} cannot be served through transformers: {error}. Use a model that docs/architectures.md lists."
    )


def _remarks(pretrained: Any, config: dict[str, Any], name: str) -> Iterator[str]:
    yield f"The transformers fallback runs {name}, compiled from the code of transformers {transformers.__version__}."
    if config.get("auto_map"):
        yield "The code that auto_map names in config.json is not run."
    if pretrained.config.get_text_config() is not pretrained.config or "vision_config" in config:
        yield "Only text is served: the fallback runs no encoder of images or audio."
