"""GGUF, llama.cpp's container: one file with the config, the tokenizer, and tensors that each have their own type.

A GGUF is served from a small cached folder of the ordinary files, so nothing outside this package knows the container.

locating   Gathers a model's files, in a folder or on the hub. `names` chooses among them.
header     A file's metadata and its list of tensors, read within bounds.
folder     The cache of those folders. `origin` is each one's record of the files that it stands for.
families   Each architecture's config.json, and the model's name for each tensor. `stored` is what it answers with.
tokenizer  The tokenizer's files, templates and end tokens, made from the `vocabulary` and `pre_tokenizers`.
blocks     The tensor types, read into the weight forms. `codebooks` has the rare ones, and `floats` is for vectors.
reader     The `Checkpoint`.
"""
