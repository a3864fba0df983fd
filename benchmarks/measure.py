"""How every benchmark times and reports: medians of warm runs, each beside its peer and its target."""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from functools import cache

# A forked child starts with its parent's peak memory, so a small process does the starting and measuring.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
# These slow SciPy's BLAS or every Python start, for tilecli and its peers alike.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def installed(module):
    return importlib.util.find_spec(module) is not None


@cache
def has_backend(name):
    from tilecli.tools.backends import describe

    return describe(name)["available"]


def host_seconds(work, repeats=7):
    work()
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def alone(work, repeats=7):
    """NumPy and SciPy each have BLAS threads, which spin for a while after a call."""
    time.sleep(0.2)
    return host_seconds(work, repeats)


def cuda_seconds(work, repeats=15):
    """Between events on the default stream, which CuPy and PyTorch share. Calls are queued back to back."""
    import cupy

    work()
    work()
    events = [cupy.cuda.Event() for _ in range(repeats + 1)]
    for event in events[:-1]:
        event.record()
        work()
    events[-1].record()
    events[-1].synchronize()
    return statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:])) / 1e3


@cache
def cuda_copy_rate():
    """Bytes read plus bytes written each second by a device-to-device copy of 1 GiB."""
    import cupy

    source = cupy.random.random(1 << 28, dtype="f4")
    target = cupy.empty_like(source)
    return 2 * source.nbytes / cuda_seconds(lambda: target.data.copy_from_device_async(source.data, source.nbytes))


def processes(commands, folder=None, repeats=5, before=None):
    """The median seconds and the peak MiB of each whole process, after one warm-up. `before` runs untimed each time.

    The commands take turns, so that a machine whose speed drifts slows them alike.
    """
    environment = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}

    def once(words):
        if before:
            before()
        command = [sys.executable, "-S", "-c", _MEASURE, *map(str, words)]
        return [*map(float, subprocess.check_output(command, cwd=folder, env=environment).split())]

    rounds = [[once(words) for words in commands] for _ in range(repeats + 1)]
    counted = zip(*(rounds[1:] or rounds), strict=True)  # without repeats, the warm-up itself
    return [(statistics.median(seconds for seconds, _ in runs), max(peak for _, peak in runs)) for runs in counted]


def process(words, folder=None, repeats=5, before=None):
    return processes([words], folder, repeats, before)[0]


def python(script):
    return [sys.executable, "-c", script]


def heading(title):
    print(f"\n## {title}\n\n| Case | tilecli | Peer | Its time | Ratio | Target |\n|{' --- |' * 6}", flush=True)


def report(case, ours, peer, theirs, target=None, note=""):
    """One row. The ratio is the peer's time over ours, and the target the least that it should be."""
    ratio = theirs / ours
    verdict = "" if target is None else f"{target:g}{'' if ratio >= target else ' (missed)'}"
    cells = [f"{case}; {note}" if note else case, _time(ours), peer, _time(theirs), f"{ratio:.2f}", verdict]
    print(f"| {' | '.join(cells)} |", flush=True)


def _time(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def run_sections(description, **sections):
    """Runs the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("section", nargs="*", help=f"any of {', '.join(sections)}")
    for name in parser.parse_args().section or sections:
        sections[name]()
