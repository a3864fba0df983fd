"""Runs every benchmark that this machine can, each in a process of its own, and prints their tables."""

import subprocess
import sys
from pathlib import Path

SCRIPTS = (
    "elementwise",
    "layouts",
    "expressions",
    "matrix",
    "cholesky",
    "opencl",
    "batches",
    "checking",
    "checkpoints",
    "wide",
)

if __name__ == "__main__":
    paths = [Path(__file__).with_name(f"{name}.py") for name in SCRIPTS]
    sys.exit(max(abs(subprocess.run([sys.executable, path]).returncode) for path in paths))
