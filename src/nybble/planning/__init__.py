"""Decides, from shapes alone, what each rank holds, on which kernels, and how much fits."""
