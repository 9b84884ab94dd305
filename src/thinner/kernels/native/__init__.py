"""Compiling a model to programs of native kernels, choosing each kernel by timing, and running them."""
