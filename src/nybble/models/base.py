"""What the planner and the runner know of any model, be it a decoder or an encoder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

from nybble.core.pooling import EncoderSpec, Method
from nybble.core.translation import Translation
from nybble.layers.base import Layer
from nybble.layers.norm import RmsNorm
from nybble.layers.pooler import Dense, Pooler
from nybble.layers.vision import VisionEncoder
from nybble.layers.vocabulary import LMHead
from nybble.models.config import ModelConfig

Task = Literal["generate", "embed", "classify"]


class ResidualStream(Layer):
    def all_reduce(self, term: Tensor, factor: float = 1.0, norm: RmsNorm | None = None) -> Tensor:
        """The sum of the shards' partial results, normalized and scaled, ready to add to the residual stream."""
        total = self.communicator.all_reduce(term)
        return self.scaled(norm.forward(total) if norm else total, factor)

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.backend.scale(x, factor)


class Model(nn.Module):
    """A model, whose `model` computes hidden states. From them `lm_head` gives logits, or `pooler` vectors."""

    model: ResidualStream
    name_aliases: Mapping[str, Sequence[str]] = {}  # See `NameAliases` in checkpoint/reader.py.
    translation: Translation | None = None  # In place of those, where names follow no such rule.
    stored_task: Task = "generate"  # What its checkpoint was saved to do.
    scratch_width: int = 0  # The values of a token that a step holds beside those of the matrices that are split.
    usual_pooling: Method
    encoder: EncoderSpec | None = None  # An encoder reads each prompt whole, in both directions, and caches nothing.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.lm_head: LMHead | None = None
        self.pooler: Pooler | None = None
        self.visual: VisionEncoder | None = None
        self.left_out: list[str] = []  # Prefixes of tensors that a file may hold, and that are not read.
        self.idle_modules: list[str] = []  # A file or an adapter may have these, which no engine computes with.

    @property
    def family(self) -> str:
        return type(self).__name__

    def can_cut_before(self, layer: int) -> bool:
        """Whether a pipeline's stage may begin with this layer."""
        return True

    def classifier(self, labels: int) -> Sequence[Layer]:
        """The layers of the family's ForSequenceClassification. A decoder has just one."""
        return [Dense("score", self.config.hidden_size, labels, bias=False)]

    def pool_into(self, layers: Iterable[Layer]) -> None:
        """Puts these in place of whatever head the checkpoint was saved with."""
        self.lm_head, self.pooler = None, Pooler(layers)

    def limit_context(self, length: int) -> None:
        """Tells the model the longest context that will be served, before its weights are loaded."""

    def stream_width(self, layer: int) -> int:
        """How many values of each token go from the stage before to one that begins with this layer."""
        return self.config.hidden_size

    def layer_of(self, path: str) -> int:
        """The index of the layer that a module stays with in a pipeline: its own, or else the first or the last."""
        if path.startswith("model.layers."):
            return int(path.split(".")[2])
        return self.config.num_hidden_layers - 1 if path.startswith(("model.norm", "lm_head", "pooler")) else 0

    def leave_out_predictors(self, count: int) -> None:
        """Passes over so many layers for multi-token prediction (MTP), which are numbered on from the last other."""
        self.left_out += (f"model.layers.{self.config.num_hidden_layers + extra}." for extra in range(count))

    def drop_vision_encoder(self) -> None:
        self.visual = None
        self.left_out += (prefix for prefix in self.name_aliases if prefix.startswith("visual."))
