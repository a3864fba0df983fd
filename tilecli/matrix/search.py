"""Finds where a test first holds in an array, wherever it lies, for an error message."""

from tilecli.matrix.elements import Function
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View


def first_index(executor: Executor, test: Function, view: View) -> Shape | None:
    """Returns the index of the first element that passes the test, in C order. It bisects an axis at a time."""
    box = [slice(0, extent) for extent in view.shape]

    def holds() -> bool:
        return executor.map(test, [view[tuple(box)]], [], alarms=1)[0]

    if not holds():
        return None
    for axis, extent in enumerate(view.shape):
        low, high = 0, extent
        while high - low > 1:
            middle = (low + high) // 2
            box[axis] = slice(low, middle)
            low, high = (low, middle) if holds() else (middle, high)
        box[axis] = slice(low, high)
    return tuple(span.start for span in box)
