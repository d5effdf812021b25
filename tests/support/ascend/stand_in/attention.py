"""Fused attention, in the TND layout, and over a paged cache in the BSND layout.

The wheel's list of limits for TND (no paging, no GQA, bfloat16 alone, head size 192, at most 65536 tokens) and for MLA
(32 heads or more, at most 16 queries a sequence) is out of date. The page's list replaces it here.
"""

import functools
from itertools import pairwise

import torch

from tests.support.ascend.stand_in import rules
from tests.support.ascend.stand_in.rules import HALVES, require

UNLIMITED = 2**31 - 1
MASK_SIZE = 2048
LATENT_SIZE = 512
ROPE_SIZE = 64
FULL, CAUSAL, BAND = 0, 3, 4
QUERIES_AT_ONCE = 512  # Bounds the memory that scores take.


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    query_rope,
    key_rope,
    num_heads,
    scale,
    pre_tokens,
    next_tokens,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
    softmax_lse_flag,
):
    require(input_layout in ("TND", "BSND"), "input_layout", "the stand-in implements only 'TND' and 'BSND'")
    packed, result_shape = input_layout == "TND", query.shape[:-1]
    rules.dtype("query", query, *HALVES)
    rules.rank("query", query, 3 if packed else 4)
    tensors = {"query": query, "key": key, "value": value, "query_rope": query_rope, "key_rope": key_rope}
    for name, tensor in tensors.items():
        if tensor is not None:
            rules.dtype(name, tensor, query.dtype)
            rules.contiguous(name, tensor)
    require((query_rope is None) == (key_rope is None), "key_rope", "must be given with query_rope, and only with it")
    paged, mla = block_table is not None, query_rope is not None
    if not packed:
        is_plain = paged and not mla and actual_seq_lengths is None
        require(is_plain, "input_layout", "the stand-in implements 'BSND' only for plain, paged and whole sequences")
        rules.rank("key", key, 3)
        actual_seq_lengths = [query.shape[1] * (number + 1) for number in range(len(query))]
        query = query.flatten(0, 1)
    absorbed = mla and query.shape[2] == LATENT_SIZE
    require(not (absorbed and softmax_lse_flag), "softmax_lse_flag", "is not supported with head size 512")
    kv_heads = num_key_value_heads or num_heads
    _check_heads(query, num_heads, kv_heads, absorbed)

    query_spans = _spans("actual_seq_lengths", actual_seq_lengths, len(query))
    query_lengths = [end - start for start, end in query_spans]
    longest_query = max(query_lengths)
    require(
        len(actual_seq_lengths_kv or ()) == len(query_spans),
        "actual_seq_lengths_kv",
        "must have as many entries as actual_seq_lengths",
    )
    if paged:
        _check_block_size(block_size, longest_query, absorbed)
    keys, values, key_ropes = (
        None if tensors[name] is None else _by_token(name, tensors[name], kv_heads, block_size if paged else None)
        for name in ("key", "value", "key_rope")
    )
    if paged:
        key_spans = [(0, length) for length in actual_seq_lengths_kv]
        _check_block_table(block_table, actual_seq_lengths_kv, len(key), block_size)
        rules.shape("value", value, key.shape)
    else:
        key_spans = _spans("actual_seq_lengths_kv", actual_seq_lengths_kv, len(key))
        rules.shape("value", value, (*key.shape[:2], value.shape[2]))
    key_lengths = [end - start for start, end in key_spans]
    rules.within("actual_seq_lengths_kv", "a context", max(key_lengths), 0, 20971520 if longest_query > 1 else 262144)

    rules.one_of("key", keys.shape[-1], (query.shape[2],), "the head size must be that of query,")
    if packed:
        _check_head_sizes(query.shape[2], values.shape[-1], mla, paged, num_heads != kv_heads)
    else:
        rules.within("query", "the head size", query.shape[2], 16, 512)
        rules.multiple("query", "the head size", query.shape[2], 16)
    if mla:
        rules.shape("query_rope", query_rope, (*query.shape[:2], ROPE_SIZE))
        rules.shape("key_rope", key_rope, (*key.shape[:-1], key.shape[-1] // keys.shape[-1] * ROPE_SIZE))
    hidden = None
    if not packed and longest_query == 1:
        rules.one_of("sparse_mode", sparse_mode, (FULL,), "pre_tokens has no effect on one query, so it must be")
    if not packed and sparse_mode == FULL:
        hidden, atten_mask = atten_mask, None
    if hidden is not None:
        rules.dtype("atten_mask", hidden, torch.bool, torch.int8, torch.uint8)
        rules.contiguous("atten_mask", hidden)
        columns = max(hidden.shape[-1], block_table.shape[1] * block_size)
        rules.shape("atten_mask", hidden, (len(query_spans), 1, longest_query, columns))
    _check_sparsity(sparse_mode, atten_mask, pre_tokens, next_tokens, query_lengths, key_lengths)
    band = {FULL: None, CAUSAL: (UNLIMITED, 0), BAND: (pre_tokens, next_tokens)}[sparse_mode]

    def compute():
        if atten_mask is not None:
            require(_is_causal(atten_mask), "atten_mask", "must be nonzero strictly above the diagonal, and only there")
        if absorbed:
            require(key.data_ptr() == value.data_ptr(), "value", "with head size 512, must be the same tensor as key")
        output = rules.undefined(query, (len(query), num_heads, values.shape[-1]))
        lse = rules.undefined(query, (len(query), num_heads, 1), torch.float32)
        queries = (torch.cat((query, query_rope), -1) if mla else query).float()
        for sequence, ((start, end), (first, last)) in enumerate(zip(query_spans, key_spans, strict=True)):
            if start == end or first == last:
                continue
            place = _slots(block_table[sequence], last, len(key), block_size) if paged else slice(first, last)
            mask = None if hidden is None else hidden[sequence, 0, :, :last] != 0
            if mask is not None:
                is_read = ~mask.all(0)
                place, mask = tuple(each[is_read] for each in place), mask[:, is_read]
            context = torch.cat((keys[place], key_ropes[place]), -1) if mla else keys[place]
            _attend(queries[start:end], context, values[place], scale, band, mask, output[start:end], lse[start:end])
        if not key.numel():  # Zeros are promised for this case alone, not for one sequence without keys.
            output.zero_()
        if not packed:
            lse = lse.view(*result_shape, 1).transpose(1, 2).contiguous()
        # Without the flag the texts promise one zero, and the meta function nothing.
        return output.view(*result_shape, -1), lse if softmax_lse_flag else lse.new_empty(0)

    return compute


def _check_heads(query, heads, kv_heads, absorbed):
    rules.one_of("num_heads", heads, (query.shape[1],), "must be the head axis of query,")
    rules.within("num_heads", "the number of heads", heads, 1, 256)
    require(kv_heads > 0 and heads % kv_heads == 0, "num_key_value_heads", "must divide num_heads")
    if absorbed:  # Its 128 heads override the general limit on the ratio.
        rules.one_of("num_heads", heads, (1, 2, 4, 8, 16, 32, 64, 128), "with head size 512, must be")
        rules.one_of("num_key_value_heads", kv_heads, (1,), "with head size 512, must be")
    else:
        rules.within("num_key_value_heads", "query heads for each", heads // kv_heads, 1, 64)


def _check_head_sizes(key_size, value_size, mla, paged, grouped):
    # Others, such as 256, or 64 with GQA, may work: vllm-ascend does not avoid them. No text promises it.
    allowed = [(128, 128), (LATENT_SIZE, LATENT_SIZE)] if mla else [(64, 64), (128, 128), (192, 128), (192, 192)]
    rules.one_of("query", (key_size, value_size), allowed, "head sizes of key and value must be")
    # These two limits are on the page of the operator's second version.
    require(not (key_size == 64 and grouped), "query", "head size 64 excludes GQA")
    require(not (value_size == 192 and (paged or grouped)), "value", "head size 192 excludes paging and GQA")


def _spans(argument, sums, total):
    require(sums, argument, "must be given")
    rules.within(argument, "the number of sequences", len(sums), 1, 4096)
    require(sums[0] != 0 or not total or argument.endswith("_kv"), argument, "must not start with 0")
    spans = list(pairwise([0, *sums]))
    require(all(start <= end for start, end in spans), argument, "must be running sums, which never fall")
    require(sums[-1] == total, argument, f"must be running sums that end at {total}, not at {sums[-1]}")
    return spans


def _check_block_size(block_size, longest_query, absorbed):
    # The text on TND allows multiples of 16 up to 1024, the general texts less. A call must satisfy them all.
    step, largest = (16, 1024) if absorbed else (128, 512) if longest_query > 1 else (16, 512)
    rules.multiple("block_size", "a block", block_size, step)
    rules.within("block_size", "a block", block_size, step, largest)


def _by_token(argument, tensor, heads, block_size):
    """A view as [tokens, heads, size], or for a cache as [blocks, block_size, heads, size]."""
    if block_size is None:
        rules.rank(argument, tensor, 3)
        rules.shape(argument, tensor, (len(tensor), heads, tensor.shape[2]))
        return tensor
    rules.rank(argument, tensor, 3, 4)
    rules.within(argument, "the number of elements", tensor.numel(), 1, 2**31 - 1)
    if tensor.dim() == 4:
        rules.shape(argument, tensor, (len(tensor), heads, block_size, tensor.shape[3]))
        return tensor.transpose(1, 2)
    rules.shape(argument, tensor, (len(tensor), block_size, tensor.shape[2]))
    rules.within(argument, "the last axis", tensor.shape[2], 1, 65535)
    rules.multiple(argument, "the last axis", tensor.shape[2], heads)
    return tensor.unflatten(2, (heads, -1))


def _check_block_table(table, lengths, blocks, block_size):
    rules.dtype("block_table", table, torch.int32)
    rules.rank("block_table", table, 2)
    require(len(table) == len(lengths), "block_table", "must have one row for each sequence")
    require(min(lengths) >= 0, "actual_seq_lengths_kv", "must not be negative")
    needed = [-(-length // block_size) for length in lengths]
    require(table.shape[1] >= max(needed), "block_table", f"must have {max(needed)} columns or more")
    # Both texts say so, and make no exception for blocks that sequences share.
    require(blocks >= sum(needed), "key", f"must have as many blocks as the lengths add up to, {sum(needed)}")


def _check_sparsity(mode, mask, before, after, query_lengths, key_lengths):
    rules.one_of("sparse_mode", mode, (FULL, CAUSAL, BAND))
    if mode != BAND:  # The device would ignore the limits, and attend to more than the caller meant.
        require(before == UNLIMITED, "pre_tokens", "has no effect unless sparse_mode is 4")
        harmless = after == UNLIMITED or (after == 0 and mode == CAUSAL)
        require(harmless, "next_tokens", "has no effect unless sparse_mode is 4")
    if mode == FULL:
        require(mask is None, "atten_mask", "must be None with sparse_mode 0, but in BSND")
        return
    require(mask is not None, "atten_mask", "must be given with sparse_mode 3 or 4")
    rules.dtype("atten_mask", mask, torch.bool, torch.int8, torch.uint8)
    rules.shape("atten_mask", mask, *((1,) * ones + (MASK_SIZE, MASK_SIZE) for ones in range(3)))
    rules.contiguous("atten_mask", mask)
    if mode == CAUSAL:  # The wheel also forbids equal lengths, which every first prefill has.
        fits = all(queries <= keys for queries, keys in zip(query_lengths, key_lengths, strict=True))
        require(fits, "actual_seq_lengths_kv", "with sparse_mode 3, no sequence may have fewer keys than queries")
    else:
        require(before >= -min(query_lengths), "pre_tokens", "must be at least minus the length of the query")
        require(after >= -min(key_lengths), "next_tokens", "must be at least minus the length of the context")
        require(before + after >= 0, "pre_tokens", "must be at least minus next_tokens")


@functools.cache
def _causal_mask():
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool).triu_(1).flatten()


def _is_causal(mask):
    mask, causal = mask.flatten(), _causal_mask()
    # Every call checks four million entries, so try them eight at a time first.
    if mask.storage_offset() % 8 == 0 and torch.equal(mask.view(torch.int64), causal.view(torch.int64)):
        return True
    return torch.equal(mask != 0, causal)


def _slots(row, length, blocks, block_size):
    positions = torch.arange(length)
    ids = row[positions // block_size].long()
    rules.values_within("block_table", ids, 0, blocks - 1)  # The device does not check, and reads other memory.
    return ids, positions % block_size


def _attend(queries, keys, values, scale, band, mask, output, lse):
    """Fills `output` and `lse` for one sequence. A query that sees no key gets NaN."""
    kv_heads = keys.shape[1]
    keys, values = keys.float().permute(1, 2, 0), values.float().transpose(0, 1)
    length = keys.shape[2]
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        part = queries[rows].transpose(0, 1)
        heads, count, size = part.shape
        scores = (part.reshape(kv_heads, -1, size) @ keys).view(heads, count, length) * scale
        if band is not None:
            # The last query lines up with the last key, and both ends of the band are inside it.
            distance = torch.arange(length) - (torch.arange(count) + start + length - len(queries))[:, None]
            scores.masked_fill_((distance < -band[0]) | (distance > band[1]), -torch.inf)
        if mask is not None:
            scores.masked_fill_(mask[rows], -torch.inf)
        weights = scores.softmax(-1)
        output[rows] = (weights.view(kv_heads, -1, length) @ values).view(heads, count, -1).transpose(0, 1)
        # The largest weight is exp(largest score - lse).
        lse[rows, :, 0] = (scores.amax(-1) - weights.amax(-1).log()).T
