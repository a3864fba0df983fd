"""What a header says about an array, in terms that every format shares."""

import math
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from tilecli.errors import InputError
from tilecli.views import MOST_AXES, Shape
from tilecli_kernels.dtypes import DType

_MAX_BYTES = (1 << 63) - 1
DAMAGED = "the file is damaged; copy or write it again"


class Layout(NamedTuple):
    """How the elements of an array lie in a file."""

    # None for elements whose meaning the file does not give, or that tilecli does not know.
    dtype: DType | None
    # The bytes of one element, or zero if the header does not say.
    width: int
    shape: Shape
    fortran: bool = False
    swapped: bool = False
    # The file's own word for the type.
    stored_type: str = ""
    # A message and a hint, for elements that not even `@` can read, such as text.
    refusal: tuple[str, str] | None = None
    # The bits of one element in the file, if several share a byte there. In memory each has a byte of its own.
    packed_bits: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.packed_bits or 8 * self.width) // 8

    @property
    def is_dense(self) -> bool:
        """Whether the elements are little-endian and in C order."""
        return not (self.swapped or (self.fortran and len(self.shape) > 1))

    @property
    def is_untyped(self) -> bool:
        """Whether the elements are NumPy's plain bytes, as which it saves bf16 and fp8."""
        return self.stored_type.startswith("V")

    def fitted_to(self, nbytes: int) -> "Layout":
        """Returns the layout with its width taken from the size of its data, if the header gave none."""
        count = math.prod(self.shape)
        if self.width or self.refusal or not count:
            return self
        if nbytes < count or nbytes % count:
            message = f"its type `{brief(self.stored_type)}` is not supported, and its elements are not whole bytes"
            return self._replace(refusal=(message, "have the program that wrote it save a type of 8 bits or more"))
        return self._replace(width=nbytes // count)


class NamedArray(NamedTuple):
    """What a header says of an array that is about to be written. Only an archive stores the name."""

    name: str
    dtype: DType
    shape: Shape


def checked_shape(shape: object, width: int) -> Shape:
    """Returns a header's shape as a tuple, or refuses it."""
    if not isinstance(shape, tuple | list) or any(type(extent) is not int or extent < 0 for extent in shape):
        raise InputError("its shape is not a list of sizes", DAMAGED)
    if len(shape) > MOST_AXES:
        raise InputError(f"it has {len(shape)} axes, and the limit is {MOST_AXES}", "merge some axes with a reshape")
    if math.prod(extent or 1 for extent in shape) * max(width, 1) > _MAX_BYTES:
        raise InputError("its shape is larger than any file", "check the shape; if a header gave it, " + DAMAGED)
    return tuple(shape)


def require_size(needed: int, found: int) -> None:
    """Refuses data that has more or fewer bytes than its header, or a raw dump's shape, calls for."""
    if found < needed:
        message = f"it is cut short: it should have {needed:,} bytes of data, and has {found:,}"
        raise InputError(message, "check that it was written or copied to the end")
    if found > needed:
        message = f"it has more data than the {needed:,} bytes that it should have"
        hint = "if it holds several arrays, save each to its own file or to an .npz; if you gave its shape, check that"
        raise InputError(message, hint)


def brief(text: str, most: int = 60) -> str:
    """Shortens text from a file or from the user, for a message."""
    return text if len(text) <= most else text[: most - 3] + "..."


def listing(names: Collection[str], most: int = 8) -> str:
    """Quotes the first few names, and counts the rest."""
    shown = ", ".join(f"`{brief(name, 100)}`" for name in islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
