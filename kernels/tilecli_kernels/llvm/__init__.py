"""Kernels as LLVM IR, with explicit vectors, so that no optimisation pass is needed."""
