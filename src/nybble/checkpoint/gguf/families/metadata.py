"""An architecture's metadata. A key that nothing reads might change the arithmetic, so each read is noted."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from nybble.checkpoint.gguf.header import Header, TensorInfo

Config = dict[str, Any]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Few = Annotated[int, Meta(ge=0, le=4096)]

_SHOWN_BY_TENSORS = (
    "vocab_size",
    "tensor_data_layout",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_shared_count",
    "leading_dense_block_count",
    "full_attention_interval",
    "n_deepstack_layers",
    "attention.value_length",
    "attention.recurrent_layers",
)
_ROTATED_WEIGHTS = "prism."  # These keys stand outside the architecture's, and say that the weights were transformed.


class Metadata:
    """Keys are given without the `prefix`, which is the architecture's name. `blocks` begins a layer's tensors."""

    def __init__(self, header: Header, prefix: str | None = None, blocks: str = "blk") -> None:
        self.header, self._prefix, self._blocks = header, f"{prefix or header.architecture}.", blocks
        self._read = set(_SHOWN_BY_TENSORS)

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        self._read.add(key)
        return self.header.get(self._prefix + key, kind, *default)

    def size(self, key: str, *default: int) -> int:
        """A size that all layers share. A hybrid model lists one for each layer, with 0 where it has no meaning."""
        given = self.get(key, Count | list[Annotated[int, Meta(ge=0, lt=2**31)]], *default)
        if isinstance(given, int):
            return given
        if len(sizes := set(given) - {0}) > 1:
            raise self.header.invalid(f"its key {self._prefix}{key} differs between layers, which is not supported")
        return int(max(sizes, default=1))

    def optional(self, keys: Mapping[str, tuple[str, Any]]) -> Config:
        """Takes a config's names, each with its key and its type. Those whose keys are absent are left out."""
        return {name: value for name, read in keys.items() if (value := self.get(*read, None)) is not None}

    def allow(self, key: str, *values: Any) -> None:
        """Accepts a key that changes nothing, or if `values` are given, that changes nothing at those."""
        if not values or self.header.metadata.get(self._prefix + key) in values:
            self._read.add(key)

    def unread(self) -> dict[str, Any]:
        """The keys that were neither read nor allowed. A feature that is switched off does not count."""
        return {
            key: value
            for key, value in self.header.metadata.items()
            if key.startswith((self._prefix, _ROTATED_WEIGHTS))
            and value
            and key.removeprefix(self._prefix) not in self._read
        }

    @cached_property
    def layers(self) -> range:
        """Without those for multi-token prediction, which come last."""
        return range(self.get("block_count", Few) - self.get("nextn_predict_layers", Few, 0))

    def tensor(self, layer: int, name: str) -> TensorInfo | None:
        return self.header.tensors.get(f"{self._blocks}.{layer}.{name}")

    def has(self, *names: str) -> bool:
        """Whether any layer has one of these tensors."""
        return any(self.tensor(layer, name) for layer in self.layers for name in names)

    def inputs_of(self, module: str) -> int | None:
        """The width that a module takes, in the first layer that has it."""
        found = (self.tensor(layer, f"{module}.weight") for layer in self.layers)
        return next((tensor.shape[-1] for tensor in found if tensor), None)

    @property
    def width(self) -> int:
        return self.size("embedding_length")

    @property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.width // self.heads)


def given(config: Config) -> Config:
    """Leaves out what is None, so that the family's defaults stand."""
    return {key: value for key, value in config.items() if value is not None}


def family(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}
