"""Host memory, and the bridge to NumPy, which is imported on first use: it would double a command's start-up."""

import contextlib
import ctypes
import mmap
import os
import resource
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tilecli.errors import DeviceMemoryError, InputError
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MAPPED_FROM = 1 << 16
_HUGE_PAGES_FROM = 1 << 22
_word_at = ctypes.c_size_t.from_address

# Buffers leave this much of a limited address space to Python and the C libraries, some of which abort without it.
_HEADROOM = 12 << 20
# Each limit on the address space: its option of `ulimit`, and the field of /proc/self/statm that it caps.
_ULIMITS = {resource.RLIMIT_AS: ("-v", 0), resource.RLIMIT_DATA: ("-d", 5)}


class Ulimit(NamedTuple):
    """A limit on the memory that this process may map, and the bytes that are free under it."""

    free: int
    option: str
    nbytes: int


def ulimits() -> list[Ulimit]:
    """Returns those of `ulimit -v` and `ulimit -d` that are set."""
    found = []
    for which, (option, field) in _ULIMITS.items():
        limit = resource.getrlimit(which)[0]
        if limit != resource.RLIM_INFINITY and os.path.exists("/proc/self/statm"):
            with open("/proc/self/statm", "rb", buffering=0) as usage:
                used = int(usage.read(256).split()[field]) * mmap.PAGESIZE
            found.append(Ulimit(limit - used - _HEADROOM, option, limit))
    return found


def require_room(purpose: str, nbytes: int, code_bytes: int = 0) -> None:
    """Raises `DeviceMemoryError` unless the ulimits leave room for so much data, and a library's code beside it."""
    for limit in ulimits():
        needed = nbytes + (code_bytes if limit.option == "-v" else 0)
        if needed > limit.free:
            message = (
                f"`ulimit {limit.option} {limit.nbytes >> 10}` leaves {max(limit.free, 0) >> 20} MiB, "
                f"too little for {purpose} ({-(-needed >> 20)} MiB)"
            )
            raise DeviceMemoryError(message, f"raise the limit, or lift it with `ulimit {limit.option} unlimited`")


class HostBuffer:
    """A buffer in host memory: so many bytes at an address, which stay valid while `owner` lives."""

    __slots__ = ("__weakref__", "address", "nbytes", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.address, self.nbytes, self.owner = address, nbytes, owner

    @classmethod
    def allocate(cls, nbytes: int) -> "HostBuffer":
        """Returns a new buffer of zeros, or raises `DeviceMemoryError`."""
        if nbytes < _MAPPED_FROM:
            small = bytearray(nbytes or 1)
            return cls(ctypes.addressof(ctypes.c_char.from_buffer(small)), nbytes, small)
        require_room("a buffer", nbytes)
        try:
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise DeviceMemoryError(f"no room for {nbytes:,} bytes in host memory", "set --memory lower") from error
        if nbytes >= _HUGE_PAGES_FROM:
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and may have them off
                pages.madvise(mmap.MADV_HUGEPAGE)
        return cls(ctypes.addressof(ctypes.c_char.from_buffer(pages)), nbytes, pages)

    def window(self, start: int, nbytes: int) -> memoryview:
        """Returns a memoryview of part of the buffer, which keeps the buffer alive."""
        everything = _Everything.from_address(self.address + start)
        vars(everything)["buffer"] = self
        return memoryview(everything).cast("B")[:nbytes]

    def read(self, view: View, into: memoryview) -> None:
        _copy(view.packed(_borrowed(into)), view)

    def write(self, view: View, data: memoryview) -> None:
        _copy(view, view.packed(_borrowed(data)))


# ctypes makes a class for each array length, so one of the largest length serves every window.
_Everything = ctypes.c_char * (1 << 56)


def _borrowed(data: memoryview) -> HostBuffer:
    import numpy as np

    return HostBuffer(np.frombuffer(data, np.uint8).ctypes.data, data.nbytes, data)


def _copy(target: View, source: View) -> None:
    distinct = tuple(source.storage_order)
    element = {16: "c16"}.get(source.dtype.size, f"u{source.dtype.size}")
    _untyped(target.rearranged(distinct), element)[...] = _untyped(source.rearranged(distinct), element)


class _ArrayInterface:
    def __init__(self, view: View, typestr: str) -> None:
        self.memory = view.memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": typestr,
            "shape": view.shape,
            "strides": tuple(stride * view.dtype.size for stride in view.strides),
            "data": (view.memory.address + view.offset * view.dtype.size, False),
        }


def _untyped(view: View, element: str) -> "NDArray[Any]":
    import numpy as np

    return np.asarray(_ArrayInterface(view, np.dtype(element).str))


@cache
def numpy_dtype(dtype: DType) -> "np.dtype[Any]":
    import numpy as np

    if dtype.is_narrow and dtype != dtypes.F16:
        import ml_dtypes  # noqa: F401  (it registers these names with NumPy)
    return np.dtype(dtype.numpy_name)


def element_type(numpy_type: "np.dtype[Any]") -> DType:
    """Returns the element type for a NumPy dtype, including the spellings that `np.load` gives narrow types."""
    if numpy_type.names and len(numpy_type.names) == 1:
        name = numpy_type.names[0]
    else:
        name = "bfloat16" if numpy_type.name == "void16" and not numpy_type.names else numpy_type.name
    dtype = dtypes.BY_NAME.get(name)
    if dtype is None or dtype.size != numpy_type.itemsize:
        raise InputError(f"arrays of type {numpy_type} are not supported", "use a float, complex, integer or bool type")
    return dtype


def as_numpy(view: View) -> "NDArray[Any]":
    """Returns a view of host memory as a NumPy array, which is a copy only if its bytes are swapped."""
    array = _untyped(view, f"V{view.dtype.size}")
    if view.swapped:
        element = f"c{view.dtype.size}" if view.dtype.is_complex else f"u{view.dtype.size}"
        array = array.view(element).byteswap()
    return array.view(numpy_dtype(view.dtype))


def numpy_maker(view: View) -> "Callable[[HostBuffer], NDArray[Any]]":
    """Returns a quick `as_numpy` for buffers with this layout and native byte order. The caller keeps them alive."""
    import numpy as np

    size = view.dtype.size
    shape, dtype, strides = view.shape, numpy_dtype(view.dtype), [stride * size for stride in view.strides]
    everything: Any = _Everything.from_address(1)  # NumPy takes a null pointer for no buffer
    offset = view.offset * size - 1
    return lambda buffer: np.ndarray(shape, dtype, everything, buffer.address + offset, strides)


@lru_cache(maxsize=1024)
def element_layout(numpy_type: "np.dtype[Any]", byte_strides: Shape) -> tuple[DType, Shape | None]:
    """Returns an array's element type, and its strides in elements, or None if they are not whole elements."""
    dtype = element_type(numpy_type)
    whole = not any(stride % dtype.size for stride in byte_strides)
    return dtype, tuple(stride // dtype.size for stride in byte_strides) if whole else None


def memory_of(array: "NDArray[Any]") -> HostBuffer:
    """In NumPy's ABI the data's address is an array's first field. `array.ctypes.data` takes ten times as long."""
    return HostBuffer(_word_at(id(array) + object.__basicsize__).value, array.nbytes, array)


def from_numpy(array: "NDArray[Any]") -> View:
    dtype, strides = element_layout(array.dtype, array.strides)
    if strides is None:
        return from_numpy(array.copy())
    return View(memory_of(array), dtype, array.shape, strides, 0, not array.dtype.isnative)
