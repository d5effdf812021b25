"""Our own C++ kernels, for x86 processors."""
