"""Matrix work on CUDA: tensor cores on Hopper, cuBLAS, and the portable tiles, each where it is fastest."""
