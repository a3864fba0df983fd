"""Where a result goes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilecli.errors import InputError
from tilecli.files import npy
from tilecli.files.atomic import Target, inherited_descriptor, same_file
from tilecli.files.failures import disk_errors
from tilecli.files.sources import reserve, write_at
from tilecli.files.storage import FileStorage
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType


class Destination:
    def __init__(self, path: str, member: str | None = None) -> None:
        self.path, self.member = path, member

    @classmethod
    def parse(cls, spelling: str, folder: str = "") -> "Destination":
        return cls(spelling if spelling == "-" else os.path.join(folder, spelling))

    @classmethod
    def replacing(cls, view: View) -> "Destination":
        memory = view.memory
        if not isinstance(memory, FileStorage) or memory.irreplaceable:
            raise InputError("--in-place needs a floating-point .npy file", "use -o")
        return cls(memory.path)

    @property
    def is_stdout(self) -> bool:
        return inherited_descriptor(self.path) == 1

    def validate(self, dtype: DType, shape: Shape) -> None:
        Target(self.path)

    @contextmanager
    def create(self, dtype: DType, shape: Shape, inputs: Sequence[View] = ()) -> Iterator[View]:
        files = [view.memory for view in inputs if isinstance(view.memory, FileStorage)]
        header = npy.header(dtype, shape)
        with Target(self.path).draft(any(same_file(file.path, self.path) for file in files)) as source:
            view = View.dense(FileStorage(source, len(header)), dtype, shape)
            with disk_errors("write it", self.path, source.hint):
                reserve(source.descriptor(), len(header) + view.nbytes)
                write_at(source.descriptor(), memoryview(header), 0)
            yield view
            for file in files:
                file.verify_unchanged()
