"""Sorting tokens by expert, and putting them back."""

import torch

from tests.support.ascend.stand_in import rules
from tests.support.ascend.stand_in.rules import FLOATS, require


def npu_moe_init_routing_v2(
    x, expert_idx, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    rules.dtype("x", x, *FLOATS)
    rules.rank("x", x, 2)
    rules.dtype("expert_idx", expert_idx, torch.int32)
    rules.rank("expert_idx", expert_idx, 2)
    choices, pairs = expert_idx.shape[1], expert_idx.numel()
    rules.shape("expert_idx", expert_idx, (len(x), choices))
    require(active_num in (-1, 0) or active_num >= pairs, "active_num", "the stand-in does not implement dropped rows")
    rules.within("expert_num", "the number of experts", expert_num, 1, 10240)
    # The wheel supports neither default. It also has type 2, pairs of id and count, which is not implemented here.
    rules.one_of("expert_tokens_num_type", expert_tokens_num_type, (1,))
    rules.one_of("expert_tokens_num_flag", expert_tokens_num_flag, (True,))
    rules.one_of("active_expert_range", len(active_expert_range), (0, 2), "length must be")
    first, end = active_expert_range or (0, expert_num)
    require(0 <= first < end <= expert_num, "active_expert_range", "must rise, within 0..expert_num")

    def compute():
        rules.values_within("expert_idx", expert_idx, 0, expert_num - 1)
        ids = expert_idx.flatten()
        active = ((first <= ids) & (ids < end)).nonzero()[:, 0]
        sorted_ids, order = ids[active].sort(stable=True)
        sources = active[order]
        rows = rules.undefined(x, (pairs, x.shape[1]))
        rows[: len(sources)] = x[sources // choices]
        row_idx = ids.new_full((pairs,), -1)
        row_idx[sources] = torch.arange(len(sources), dtype=torch.int32)
        counts = torch.bincount(sorted_ids - first, minlength=end - first)
        return rows, row_idx, counts, rules.undefined(x, (pairs,), torch.float32)

    return compute


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    # The wheel describes this twice. Its older text, with bfloat16 alone and int64 indices, disagrees with the page.
    rules.dtype("permuted_tokens", permuted_tokens, *FLOATS)
    rules.rank("permuted_tokens", permuted_tokens, 2)
    pairs = len(permuted_tokens)
    rules.dtype("sorted_indices", sorted_indices, torch.int32)
    rules.shape("sorted_indices", sorted_indices, (pairs,))
    if probs is not None:
        rules.dtype("probs", probs, *FLOATS)
        rules.rank("probs", probs, 2)
        rules.within("probs", "the number of choices", probs.shape[1], 1, 512)
        require(probs.numel() == pairs, "probs", "must have one element for each row of permuted_tokens")

    def compute():
        # vllm-ascend repeats indices for other ranks' experts, which both texts forbid.
        rules.values_within("sorted_indices", sorted_indices, 0, pairs - 1)
        rules.unique("sorted_indices", sorted_indices)
        rows = permuted_tokens.index_select(0, sorted_indices)
        if probs is None:
            return rows
        return (rows.float().unflatten(0, probs.shape) * probs.float()[..., None]).sum(1).to(rows.dtype)

    return compute
