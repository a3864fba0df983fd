"""Matrix kernels that compile as CUDA C and as OpenCL C, for any GPU."""
