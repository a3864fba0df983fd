"""The `bench` command: timing sweeps, and a gate on an earlier sweep's times."""
