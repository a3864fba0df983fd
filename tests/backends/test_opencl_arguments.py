"""An OpenCL device may take as little as 1 KiB of arguments for a kernel."""

import numpy as np
import pyopencl as cl
import pytest

from support import assert_same
from tilecli import host
from tilecli.errors import DeviceError
from tilecli.runtime.executor import Executor
from tilecli_kernels import arithmetic
from tilecli_opencl.device import OpenClDevice


def _sum(x, y):
    return [arithmetic.add(x, y)]


def added_with_room_for(needs, monkeypatch, nbytes, x, y):
    real = needs("opencl")
    monkeypatch.setattr(cl.Device, "max_parameter_size", nbytes)
    result = np.empty_like(x)
    Executor(OpenClDevice(real.info, real.queue.device)).map(
        _sum, [*map(host.from_numpy, (x, y))], [host.from_numpy(result)]
    )
    return result


def test_arguments_that_do_not_fit_go_in_a_buffer(needs, monkeypatch, rng):
    x, y = rng.standard_normal((2, 9, 9), "f4")
    assert_same(added_with_room_for(needs, monkeypatch, 64, x, y.T), x + y.T)
    with pytest.raises(DeviceError, match="at most 2 arrays"):
        added_with_room_for(needs, monkeypatch, 24, x, y)
