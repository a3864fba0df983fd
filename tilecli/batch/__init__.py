"""Batch files: read, checked as a whole, then run in one process or on a cluster."""
