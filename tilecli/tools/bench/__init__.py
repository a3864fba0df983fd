"""Timing sweeps, and gating on a baseline."""
