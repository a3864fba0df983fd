"""Kernels as C, for CUDA and OpenCL alike."""
