"""Our own Triton kernels, and CUDA graphs, for NVIDIA cards from Ampere on."""
