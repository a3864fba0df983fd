"""Matrix kernels for the tensor cores of NVIDIA's Hopper GPUs."""
