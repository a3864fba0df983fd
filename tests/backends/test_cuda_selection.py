"""Work goes to its own GPU whichever is current, on a stand-in for a driver with two GPUs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tilecli.backend.protocol import DeviceInfo
from tilecli.errors import DeviceError, DeviceMemoryError


class Driver(threading.local):
    """Like CUDA's, a new thread is on GPU 0, and has no context until the runtime needs one."""

    number = context = 0

    def use(self, number):
        self.number, self.context = number, 100 + number

    def device(self, number):
        driver, earlier = self, []

        class Device:
            def __enter__(self):
                earlier.append(driver.number)
                if driver.number != number:
                    driver.use(number)

            def __exit__(self, *_):
                driver.use(earlier.pop())

        return Device()


@pytest.fixture
def driver(nvrtc, monkeypatch):
    from tilecli_cuda import device

    driver = Driver()
    monkeypatch.setattr(device.cupy.cuda, "Device", driver.device)
    monkeypatch.setattr(device, "runtime", SimpleNamespace(free=lambda _: driver.use(driver.number)))
    monkeypatch.setattr(device, "driver", SimpleNamespace(ctxGetCurrent=lambda: driver.context))
    return driver


def selected(number):
    from tilecli_cuda.device import Selected

    return Selected(DeviceInfo("cuda", number, "stand-in", True, 1 << 30))


@pytest.mark.parametrize("number", [0, 1])
def test_a_call_has_its_gpu_s_context_and_leaves_the_caller_s(driver, number):
    gpu = selected(number)

    def calls():
        assert gpu.call(lambda: driver.context) == 100 + number
        for current in (0, 1, 1, 0):
            driver.use(current)
            assert gpu.call(lambda: driver.context) == 100 + number
            assert driver.number == current

    calls()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(calls).result()


@pytest.mark.parametrize("current", [0, 1])
def test_cuda_s_errors_become_tilecli_s(driver, current):
    from cupy.cuda import runtime

    def fail(error):
        raise error

    gpu = selected(0)
    gpu.call(int)
    driver.use(current)
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        gpu.call(fail, MemoryError())
    with pytest.raises(DeviceError, match="stand-in failed"):
        gpu.call(fail, runtime.CUDARuntimeError(700))
    assert driver.number == current
