"""The matrix tiles: C that CUDA and OpenCL share, and a kernel for the tensor cores of Hopper."""
