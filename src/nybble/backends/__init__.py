"""The operations that models are made of, and the kernels that run them on each kind of device.

base.py         `Backend`: every operation, with its PyTorch reference. attention.py and sampling.py have their parts
operands.py     The records that those operations take, such as `Routing` and `Expert`
cpu/            C++ kernels, for x86 and Arm
cuda/           Triton kernels, for NVIDIA GPUs
ascend/         The vendor's operators, for Ascend NPUs
memory.py       A device's memory, and copies to and from the host
collectives.py  All-reduce and the other collectives among ranks. communicator.py is their interface
platform.py     What the planner needs to know of a kind of device. registry.py lists them
host.py         This machine's processors and memory
"""
