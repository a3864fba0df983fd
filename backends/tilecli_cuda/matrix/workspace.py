"""One zeroed buffer for all the small tables that a product's kernels share, as each clearing costs a launch."""

from tilecli.backend.protocol import Device
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.hopper.tma_pipeline import LARGEST_TILE

_ALIGNMENT, _BAND_BYTES = 16, 8


class Workspace:
    """The layout of the buffer, which starts with the kernels' `Control`. Reserving a table returns its offset."""

    def __init__(self, control_bytes: int) -> None:
        self._nbytes = control_bytes

    def reserve(self, nbytes: int) -> int:
        start = rounded_up(self._nbytes, _ALIGNMENT)
        self._nbytes = start + nbytes
        return start

    def reserve_bands(self, lines: int) -> int:
        return self.reserve(lines // LARGEST_TILE * _BAND_BYTES)

    def zeros(self, device: Device) -> View:
        return device.zeros(dtypes.U8, (self._nbytes,))
