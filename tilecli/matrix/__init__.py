"""Matrix operations, written once over a backend's `Engine`.

routines  fold side and transposition away, and check what the operands claim to be
panels    cut the work into pieces that fit in memory
resident  runs a piece, and runs it again with care if a fast path objects
blocks    reduce it to what the engine takes

`factoring` has the same four layers for cholesky, solve and inverse.
"""
