"""NumPy's basic indexing: the text of an index, and the part of an array that it selects."""

import re
from types import EllipsisType
from typing import NamedTuple

from tilecli.errors import InputError
from tilecli.views import MOST_AXES, Axes, Shape, View

Index = tuple[int | slice | EllipsisType | None, ...]

_WORDS = {"...": ..., "Ellipsis": ..., "None": None, "newaxis": None, "np.newaxis": None, "numpy.newaxis": None}
_INTEGER = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,30}")


class Selection(NamedTuple):
    """The elements that an index takes from an array of some shape."""

    shape: Shape
    # For each axis of the part, the array's axis that it runs along (None for a new one), and its step along that.
    axes: Axes
    steps: Shape
    # The array's index of the part's first element.
    first: Shape

    def of(self, view: View) -> View:
        """Returns the part as a view of the same memory."""
        along = zip(self.axes, self.steps, strict=True)
        strides = tuple(0 if axis is None else view.strides[axis] * step for axis, step in along)
        shift = sum(index * stride for index, stride in zip(self.first, view.strides, strict=True))
        return view.laid_out(self.shape, strides, 0 if 0 in self.shape else shift)


def parse_index(text: str) -> Index:
    """Reads what stands between the brackets of `x[0:10, ::2]`."""
    if (bare := text.strip()) == "()":
        return ()
    return tuple(_entry(each.strip(), text) for each in bare.removesuffix(",").split(","))


def _entry(entry: str, text: str) -> int | slice | EllipsisType | None:
    if entry in _WORDS:
        return _WORDS[entry]
    if _INTEGER.fullmatch(entry):
        return int(entry)
    bounds = ["" if each.strip() == "None" else each.strip() for each in entry.split(":")]
    if len(bounds) not in (2, 3) or not all(_INTEGER.fullmatch(each) for each in bounds if each):
        hint = "give whole numbers, slices, `...` and `None`, with commas between, as in `[0:10, ::2]`"
        raise InputError(f"`[{text[:60]}]` is not a basic index", hint)
    return slice(*(int(each) if each else None for each in bounds))


def select(index: Index, shape: Shape) -> Selection:
    """Returns what an index takes from an array of this shape. As in NumPy, a slice stops at the array's end."""
    sizes, axes, steps, first = list[int](), list[int | None](), list[int](), list[int]()
    for entry in _without_ellipsis(index, shape):
        axis = len(first)
        if entry is None:
            sizes, axes, steps = [*sizes, 1], [*axes, None], [*steps, 1]
        elif isinstance(entry, slice):
            if entry.step == 0:
                raise InputError("a slice's step cannot be 0", "leave it out for a step of 1")
            taken = range(shape[axis])[entry]
            sizes, axes, steps = [*sizes, len(taken)], [*axes, axis], [*steps, taken.step if len(taken) > 1 else 1]
            first.append(taken.start if taken else 0)
        elif -shape[axis] <= entry < shape[axis]:
            first.append(entry % shape[axis])
        else:
            message = f"index {entry} is outside axis {axis}, which has {shape[axis]:,} elements"
            raise InputError(message, f"indices start at 0, and the array's shape is {shape}")
    if len(sizes) > MOST_AXES:
        raise InputError(f"the index gives {len(sizes)} axes, and the limit is {MOST_AXES}", "add fewer with `None`")
    return Selection(tuple(sizes), tuple(axes), tuple(steps), tuple(first))


def _without_ellipsis(index: Index, shape: Shape) -> list[int | slice | None]:
    """Returns the entries with a whole slice for each axis that the index passes over."""
    entries = [entry for entry in index if not isinstance(entry, EllipsisType)]
    if len(index) - len(entries) > 1:
        raise InputError("an index can have only one `...`", "write `:` for each axis that is taken whole")
    named = len(entries) - entries.count(None)
    if named > len(shape):
        raise InputError(f"the index is for {named} axes, and the array's shape is {shape}", "give fewer indices")
    at = index.index(...) if ... in index else len(entries)
    return [*entries[:at], *[slice(None)] * (len(shape) - named), *entries[at:]]


def indexed(view: View, index: Index) -> View:
    """Returns `view[index]`, as NumPy means it. No data moves."""
    return select(index, view.shape).of(view)
