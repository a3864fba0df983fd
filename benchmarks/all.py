"""Runs every benchmark that this machine can, each in a process of its own, and prints their tables."""

import subprocess
import sys
from pathlib import Path

# Every other script in this folder is a benchmark. These are its modules and tools.
NOT_BENCHMARKS = ("all", "chart", "families", "measure", "polynomials", "real_kernels")

if __name__ == "__main__":
    paths = [path for path in sorted(Path(__file__).parent.glob("*.py")) if path.stem not in NOT_BENCHMARKS]
    sys.exit(max(abs(subprocess.run([sys.executable, path]).returncode) for path in paths))
