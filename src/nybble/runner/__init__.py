"""One rank at work: its weights, its KV cache, and the steps that it runs.

model_runner.py       `ModelRunner`, the way in: runs the vision encoder and the forward pass
kv_cache.py           Allocates the KV cache and the recurrent states
input_batch.py        `InputBatch`: a step's chunks as the tensors that the forward pass reads
sampling_step.py      After the forward pass: the LM head, sampling, and the verification of draft tokens
drafter.py            `Drafter`: a draft model or head, which proposes the next step's draft tokens
sampler.py            `Sampler`: each request's slot, and one call of the back end that samples for all
logprobs.py           The logprobs and ranks that requests ask for
structured_output.py  Each request's token bitmasks, from what grammar_compiler.py has compiled
pooling.py            Vectors in place of tokens, from a model that does not generate
lora.py               The slots for LoRA adapters
model_loader.py       At the start: reads, shards and packs the weights
self_check.py         At the start: compares each kernel with the reference
kernel_tests.py       The small pieces of work on which it compares them
"""
