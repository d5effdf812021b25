"""MoE routing: chooses the top-k experts, sorts the choices by expert, and sums the results, all on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, block_size, overlapped
from nybble.backends.operands import Routing

_LOWEST = tl.constexpr(-3e38)  # The merit of NaN. Only what is out of the running is lower.


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None, slots: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A token whose KV cache slot is negative pads a CUDA graph. Its experts are -1, so no weights are read for it."""
    tokens, experts = logits.shape
    chosen, weights = (logits.new_empty(tokens, routing.top_k, dtype=each) for each in (torch.int32, torch.float32))
    size = experts // routing.groups
    overlapped(_route, (tokens,))(
        *(logits, bias, scales, slots, chosen, weights, logits.stride(0), routing.scale),
        SIGMOID=routing.scoring == "sigmoid",
        NORMALIZE=routing.normalize,
        TOP_K=routing.top_k,
        GROUPS=routing.groups,
        SIZE=size,
        TOPK_GROUPS=routing.topk_groups,
        SCORES_PER_GROUP=routing.scores_per_group,
        GROUP_BLOCK=block_size(routing.groups),
        SIZE_BLOCK=block_size(size),
        num_warps=1 if experts <= 512 else 4,  # One warp needs no barriers.
    )
    return chosen, weights


@triton.jit
def _route(
    logits: Pointer, bias: Pointer, scales: Pointer, slots: Pointer, chosen: Pointer, weights: Pointer,
    stride: Scalar, scale: Scalar,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    TOPK_GROUPS: tl.constexpr, SCORES_PER_GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    expert, exists = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    biases = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    await_inputs()
    values = tl.load(logits + token * stride + expert, exists, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    merits = scores + biases
    merits = tl.where(exists, tl.where(merits > _LOWEST, merits, _LOWEST), -float("inf"))
    if TOPK_GROUPS < GROUPS:
        merits = tl.where(_rank_groups(merits, GROUPS, SCORES_PER_GROUP) < TOPK_GROUPS, merits, -float("inf"))

    place = tl.full(merits.shape, -1, tl.int32)
    for rank in range(TOP_K):
        is_best = expert == tl.min(tl.where(merits == tl.max(merits), expert, GROUPS * SIZE))
        place, merits = tl.where(is_best & exists, rank, place), tl.where(is_best, -float("inf"), merits)
    if NORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, exists, 0.0)
    nan_if_any = tl.sum(tl.where(values == values, 0.0, values))
    if slots is not None:
        expert = tl.where(tl.load(slots + token) < 0, -1, expert)
    tl.store(chosen + token * TOP_K + place, expert, place >= 0)
    tl.store(weights + token * TOP_K + place, scores * scale + nan_if_any, place >= 0)


@triton.jit
def _rank_groups(merits: Block, GROUPS: tl.constexpr, SCORES_PER_GROUP: tl.constexpr) -> Block:
    """How many groups beat each one, as a column."""
    group, member = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    worth = tl.zeros(group.shape, tl.float32)
    for _ in range(SCORES_PER_GROUP):
        best = tl.max(merits, 1)
        leader = tl.min(tl.where(merits == best[:, None], member, merits.shape[1]), 1)
        worth, merits = worth + best, tl.where(member == leader[:, None], -float("inf"), merits)
    ties_first = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
    beats = ((worth[None, :] > worth[:, None]) | ties_first) & (group[None, :] < GROUPS)
    return tl.sum(beats.to(tl.int32), 1)[:, None]


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """How many choices each expert has, and which. A token chooses one at most once, which bounds each list."""
    counts, members = chosen.new_empty(experts), chosen.new_empty(experts, len(chosen))
    overlapped(_sort_by_expert, (experts,))(chosen, counts, members, chosen.numel(), len(chosen), BLOCK=1024)
    return counts, members


@triton.jit(do_not_specialize=["choices", "tokens"])
def _sort_by_expert(
    chosen: Pointer, counts: Pointer, members: Pointer, choices: Scalar, tokens: Scalar, BLOCK: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), 0
    members += expert.to(tl.int64) * tokens
    await_inputs()
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(is_own, 0) - 1, choice, is_own != 0)
        count += tl.sum(is_own, 0)
    tl.store(counts + expert, count)


def mix(results: Tensor, chosen: Tensor, weights: Tensor, is_held: Tensor) -> Tensor:
    """`results` has a row for each choice. Those of experts that are elsewhere were never written."""
    (tokens, count), width = chosen.shape, results.shape[1]
    y, block = results.new_empty(tokens, width), 512
    grid, constants = (tokens, triton.cdiv(width, block)), {"TOP_K": count, "TOP_K_BLOCK": block_size(count)}
    overlapped(_mix, grid)(results, chosen, weights, is_held, y, width, **constants, BLOCK=block)
    return y


@triton.jit
def _mix(
    results: Pointer, chosen: Pointer, weights: Pointer, is_held: Pointer, y: Pointer, width: Scalar,
    TOP_K: tl.constexpr, TOP_K_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, TOP_K_BLOCK)[:, None]
    choice, column = token * TOP_K + place, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    expert = tl.load(chosen + choice, place < TOP_K, -1)
    is_here = tl.load(is_held + expert, expert >= 0, 0) != 0
    terms = tl.load(results + choice * width + column[None, :], is_here & (column < width)[None, :], 0.0)
    terms = terms.to(tl.float32) * tl.load(weights + choice, place < TOP_K, 0.0)
    tl.store(y + token * width + column, tl.sum(terms, 0), column < width)
