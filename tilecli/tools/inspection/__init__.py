"""The passes of `compare` and `info` over their arrays, and their displays."""
