"""What a repeated Python call on small arrays costs, for each library and device."""

from contextlib import nullcontext
from functools import partial

import numpy as np

import tilecli
from measure import has_backend, heading, host_seconds, installed, report, run_sections

CALLS = 2000
SHAPE = (64, 64)


def _timed(case, x, y, budget, wait=lambda: None):
    """The device is waited for once in each run of calls, so the figure is the host's time unless the GPU is slower."""
    for name, call in {
        "axpby": partial(tilecli.axpby, x, y, alpha=2.5),
        "axpby in place": partial(tilecli.axpby, x, y, alpha=2.5, allow_overflow=True, in_place=True),
    }.items():

        def calls(call=call):
            for _ in range(CALLS):
                call()
            wait()

        report(f"{name}, {case}", host_seconds(calls) / CALLS, "the budget", budget, 1)


def arrays():
    heading("Repeated calls on NumPy's and CuPy's arrays")
    _timed("NumPy", np.ones(SHAPE, "f4"), np.ones(SHAPE, "f4"), 30e-6)
    if has_backend("cuda"):
        import cupy

        _timed("CuPy", cupy.ones(SHAPE, "f4"), cupy.ones(SHAPE, "f4"), 30e-6, cupy.cuda.runtime.deviceSynchronize)


def tensors():
    if not installed("torch"):
        return
    import torch

    heading("Repeated calls on a bf16 PyTorch parameter and tensor")
    places = [("the CPU", "cpu", nullcontext(), lambda: None)]
    if has_backend("cuda") and torch.cuda.is_available():
        places.append(("CUDA", "cuda", nullcontext(), torch.cuda.synchronize))
        places.append(("a side stream", "cuda", torch.cuda.stream(torch.cuda.Stream()), torch.cuda.synchronize))
    for case, device, stream, wait in places:
        with stream:
            x, y = (torch.ones(SHAPE, dtype=torch.bfloat16, device=device) for _ in range(2))
            _timed(case, torch.nn.Parameter(x), y, 40e-6, wait)


if __name__ == "__main__":
    run_sections(__doc__, arrays=arrays, tensors=tensors)
