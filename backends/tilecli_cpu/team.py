"""The old name of `thread_pool`, until device.py imports that."""

from tilecli_cpu.thread_pool import ThreadPool

Team = ThreadPool
