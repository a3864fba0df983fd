"""Whole arrays to and from the files package."""

import io

import numpy as np
import pytest

from tilecli import host
from tilecli.errors import InputError
from tilecli.files import Destination, open_array


def read(view):
    buffer = host.HostBuffer.allocate(view.nbytes)
    view.memory.read(view, buffer.window(0, view.nbytes))
    return host.as_numpy(view.packed(buffer))


def load(spelling, folder=""):
    view = open_array(spelling, folder)
    array = read(view)
    view.memory.verify_unchanged()
    return array


def save(spelling, array, inputs=()):
    destination = spelling if isinstance(spelling, Destination) else Destination.parse(spelling)
    with destination.create(host.element_type(array.dtype), array.shape, inputs) as view:
        view.memory.write(view, memoryview(array.tobytes()))


def refusal(action, *arguments, kind=InputError):
    """The message and the hint, which every refusal must have."""
    with pytest.raises(kind) as caught:
        action(*arguments)
    assert caught.value.hint
    return f"{caught.value} | {caught.value.hint}"


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode("latin-1") + data


def assert_same(got, want):
    want = want.astype(want.dtype.newbyteorder("=")) if want.dtype.byteorder == ">" else want
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()
