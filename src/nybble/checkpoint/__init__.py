"""Finds a model's files, and reads every stored format into the weight forms of `nybble.core.weights`.

files                  From a folder or a hub name to local files, and which of them hold the weights. `hub` downloads.
config                 config.json and the processor's config, with --hf-overrides applied.
reader                 `Checkpoint`, which is all that the engine sees. Each container is a subclass.
tensors                safetensors files: headers, and memory-mapped tensors.
gguf/                  GGUF files, the other container.
formats/               AWQ, GPTQ, compressed-tensors and FP8, a file each.
bpe                    What the tokenizers of GGUF, SentencePiece and tiktoken files share.
dummy                  Random weights, for --load-format dummy.
sentence_transformers  The files that tell an embedding model how to pool.
peft                   LoRA adapters. `lora_fitting` rescales them by the scales that AWQ has folded in (`folds`).
record                 nybble.json, which `nybble quantize` writes.
"""
