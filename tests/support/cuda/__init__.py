"""Stand-ins for an NVIDIA card: one interprets the kernels, and one compiles them."""
