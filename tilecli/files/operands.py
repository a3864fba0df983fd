"""Opens an operand."""

import os

from tilecli.errors import InputError
from tilecli.files import npy
from tilecli.files.layout import require_size
from tilecli.files.sources import DiskFile, Stamp
from tilecli.files.storage import FileStorage
from tilecli.views import View


def open_array(spelling: str, folder: str = "") -> View:
    path = os.path.join(folder, spelling)
    try:
        with open(path, "rb") as file:
            stamp = Stamp.of(os.fstat(file.fileno()))
            layout, start = npy.read_header(file.read)
        require_size(layout.nbytes, stamp.size - start)
        if layout.dtype is None:
            raise InputError("its bytes have no type", f"name one: {spelling}@e4m3")
    except OSError as error:
        raise InputError(f"cannot open it: {error.strerror}", "check the path", path) from error
    except InputError as error:
        raise InputError(error.message, error.hint, path) from None
    memory = FileStorage(DiskFile(path, stamp), start, None if layout.dtype.is_inexact else "an integer array")
    view = View.dense(memory, layout.dtype, layout.shape[::-1] if layout.fortran else layout.shape)
    view.swapped = layout.swapped
    return view.rearranged(tuple(reversed(range(len(view.shape))))) if layout.fortran else view
