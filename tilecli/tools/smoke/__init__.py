"""The `smoke` command: every operation in every type, small and large, against the reference."""
