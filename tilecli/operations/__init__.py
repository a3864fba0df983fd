"""The operations. Each is a function that builds a graph, and has no kernel, loop or I/O of its own."""
