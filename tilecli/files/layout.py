"""What a header says about an array, in terms that every format shares."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilecli.errors import InputError
from tilecli.views import MOST_AXES, Shape
from tilecli_kernels.dtypes import DType

_MAX_BYTES = (1 << 63) - 1
DAMAGED = "the file is damaged; copy or write it again"


class Layout(NamedTuple):
    # None for bytes whose meaning the file does not give, or that tilecli does not know.
    dtype: DType | None
    width: int
    shape: Shape
    fortran: bool = False
    swapped: bool = False
    # The file's own word for the type.
    spelling: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.width

    @property
    def is_untyped(self) -> bool:
        return self.spelling.startswith("V")


def checked_shape(shape: object, width: int) -> Shape:
    if not isinstance(shape, tuple | list) or any(type(extent) is not int or extent < 0 for extent in shape):
        raise InputError("its shape is not a list of sizes", DAMAGED)
    if len(shape) > MOST_AXES:
        raise InputError(f"it has {len(shape)} axes, and the limit is {MOST_AXES}", "merge some axes with a reshape")
    if math.prod(extent or 1 for extent in shape) * width > _MAX_BYTES:
        raise InputError("its shape is larger than any file", "check the shape; if a header gave it, " + DAMAGED)
    return tuple(shape)


def require_size(needed: int, found: int) -> None:
    """A header and the data behind it must agree."""
    if found < needed:
        message = f"it is cut short: it should have {needed:,} bytes of data, and has {found:,}"
        raise InputError(message, "check that it was written or copied to the end")
    if found > needed:
        message = f"it has more data than the {needed:,} bytes that it should have"
        raise InputError(message, "if several arrays were saved into it, save each to its own file or to an .npz")


def brief(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(f"`{brief(name, 100)}`" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
