"""The one judge behind `--judge`, `--check` and `smoke`: the typed graph, interpreted in f64 and in intervals.

It takes types and shapes from the graph, and no arithmetic from the kernels. `reference.judging` is its entrance.
"""
