"""The back end for Ascend NPUs, on the public operators of `torch_npu`.

backend    The operations.
linear     Float and quantized matrix products.
moe        Experts, by a grouped GEMM.
attention  PagedAttention, and the vision encoder's.
mla        Multi-head latent attention.
recurrent  The convolution, the delta rule and the Mamba-2 scan, over many tokens at once.
segments   Batches a step's tokens for those, and reads and writes the states.
limits     The shapes that the operators take. The planner asks it too.
driver     Finds, opens and joins the NPUs.
"""
