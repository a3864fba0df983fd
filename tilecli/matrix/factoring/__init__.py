"""Cholesky factors, and the solves and inverses that rest on them, in the same layers as the products."""
