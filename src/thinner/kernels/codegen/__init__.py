"""Generating and running the machine code of the kernels. Only this package imports Numba and llvmlite."""
