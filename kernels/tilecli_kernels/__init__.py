"""Number types, scalar semantics and loop skeletons, and their rendering to CUDA C, OpenCL C and LLVM IR."""
