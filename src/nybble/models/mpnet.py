"""MPNet: RoBERTa without token types, and with T5's relative position bias, which all its layers share."""

import math
from typing import Literal

import torch
from torch import Tensor

from nybble.core.pooling import EncoderSpec
from nybble.layers.base import WeightLoader
from nybble.models import bert
from nybble.models.bert import EncoderLayer, Roberta, RobertaConfig
from nybble.models.config import Size

NAME_ALIASES = bert.NAME_ALIASES | {
    **{f".self_attn.{letter}_proj": (f".attention.attn.{letter}",) for letter in "qkvo"},
    ".attention_norm": (".attention.LayerNorm",),
    "model.": ("mpnet.", ""),
}
_BIAS_TABLE = "model.encoder.relative_attention_bias.weight"
_REACH = 128  # Greater distances share the last bucket.


class MpnetConfig(RobertaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 30527
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32  # transformers takes no other value of these two.

    def encoder(self) -> EncoderSpec:
        return EncoderSpec(token_types=0, counts_from=self.pad_token_id)


def relative_position_buckets(buckets: int) -> Tensor:
    """The bucket of each distance from a query to a key, from -_REACH to _REACH.

    Each direction has half of them. Of those, half are one distance each, and the rest widen logarithmically.
    """
    distances, exact = torch.arange(-_REACH, _REACH + 1), buckets // 4
    sizes = distances.abs()
    far = exact + ((sizes.clamp(min=exact) / exact).log() / math.log(_REACH / exact) * exact).long()
    return sizes.where(sizes < exact, far.clamp(max=2 * exact - 1)) + 2 * exact * (distances > 0)


class MpnetLayer(EncoderLayer):
    def __init__(self, config: MpnetConfig) -> None:
        super().__init__(config)
        self.table_shape = config.relative_attention_num_buckets, config.num_attention_heads

    def vectors(self, path: str) -> dict[str, tuple[int, ...]]:
        return {_BIAS_TABLE: self.table_shape}

    def load(self, path: str, loader: WeightLoader) -> None:
        table = loader.vector(_BIAS_TABLE, self.table_shape)[:, slice(*loader.span_of(self.self_attn.query_heads))]
        self.position_bias = table[relative_position_buckets(len(table)).to(table.device)].T.contiguous()


class Mpnet(Roberta):
    name_aliases = NAME_ALIASES
    layer = MpnetLayer
