"""The scheduler: which tokens of which requests each step computes, and in which KV cache blocks. No tensors here.

Read in this order:

engine          The loop: take commands, submit a step, collect its results.
sequence        One request's tokens, and how many of them are computed.
scheduler       Continuous batching, chunked prefill, admission and preemption.
kv_cache        KV cache allocation and prefix hits, across all the cache groups.
cache_groups    What a sequence holds in each: PagedAttention's block table, a sliding window, or recurrent states.
block_pool      A group's blocks, with reference counts, hashes and eviction.
prefill_budget  How much of a long prompt a step may compute while others decode.
spec_decode     Speculative decoding: the n-gram and draft model proposers, and how many tokens to draft.
encoder_cache   Which images the vision encoder runs on, and whose outputs are kept.
lora            Which LoRA adapter is in each slot.
"""
