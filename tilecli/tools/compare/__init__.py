"""The `compare` command: how far one array is from another, and whether a rule allows that."""
