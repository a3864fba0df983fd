"""Checkpoints: archives of several members, sharded indexes and models' folders, read and written whole."""
