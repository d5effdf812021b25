"""The transformers fallback: a decoder with no native file is compiled from transformers' own code.

pretrained  Builds transformers' model on the meta device, without weights.
tracer      Records its forward pass as a `graph` of PyTorch's operations, on a short prompt and on the longest.
llama4      Restates the one mixture that does not use transformers' interface for experts.
tokenwise   Compares the two, to find each tensor's token axis, and refuses whatever mixes tokens outside attention.
patterns    Recognizes norms, activations and RoPE in the graph, by what they compute.
lowering    Turns the graph into a `program` of the back end's operations and of `layers`. The rest stays PyTorch's.
sharding    Finds the attention heads and MLPs that tensor parallelism can split.
check       Compares the program with the unmodified model.
names       Translates a checkpoint's tensor names.
model       Does all that, and presents the result as a `Model`.

Importing these takes seconds, so `planning/implementation.py` does it only for a model that needs them.
"""
