"""Lays many members end to end as one vector, so that elementwise work on them is one pass and not one each."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

from tilecli.checkpoints.reading import Checkpoint, Member
from tilecli.files import FileStorage
from tilecli.files.layout import Layout
from tilecli.files.readahead import ReadAhead
from tilecli.files.sources import DiskFile
from tilecli.views import Storage, View

# A stack fits in a core's cache. A member that fills a good part of one repays a launch of its own.
_STACK_ELEMENTS, _LARGEST_STACKED, _MOST_STACKED = 1 << 18, 1 << 16, 1024


def vectors_of(members: Iterable[Member]) -> list[View]:
    """Returns dense members of one type as vectors. Neighbours in a .safetensors file are one, and get one view."""
    runs: list[list[Member]] = []
    shard, end = None, 0
    for member in members:
        if member.shard is shard and member.start == end:
            runs[-1].append(member)
        else:
            runs.append([member])
            shard = None if member.shard.directory or member.layout.packed_bits else member.shard
        end = member.start + member.nbytes
    views = [run[0].view() for run in runs]
    return [
        view.laid_out((view.size + sum([member.nbytes for member in run[1:]]) // view.dtype.size,), (1,))
        for view, run in zip(views, runs, strict=True)
    ]


def merged(views: Iterable[View]) -> list[View]:
    """Returns dense views as vectors, with each that continues the one before it in its file made part of that."""
    vectors: list[View] = []
    for view in views:
        if vectors and continues(vectors[-1], view):
            vectors[-1].shape = (vectors[-1].shape[0] + view.size,)
        elif view.size:
            vectors.append(view.laid_out((view.size,), (1,)))
    for vector in vectors:
        if type(storage := vector.memory) is FileStorage and isinstance(storage.source, DiskFile):
            storage.read_ahead = ReadAhead(storage.start, storage.start + vector.nbytes)
    return vectors


def continues(first: View, second: View) -> bool:
    """Tells whether the second of two whole, dense arrays begins in the same file just where the first ends."""
    a, b = first.memory, second.memory
    return type(a) is type(b) is FileStorage and a.source is b.source and a.start + first.nbytes == b.start


def joined(views: Iterable[View]) -> View:
    """Returns one vector of the elements of these whole arrays, which are dense, of one type, and not all empty."""
    vectors = merged(views)
    if len(vectors) == 1:
        return vectors[0]
    return View.dense(_Joined(vectors), vectors[0].dtype, (sum(vector.size for vector in vectors),))


def joined_in_order(views: Mapping[str, View], names: Sequence[str], size: int) -> View:
    """Does as `joined` for arrays that lie in this order, and have `size` elements in all.

    If the first and the last leave just enough room between them, no other's view is made.
    """
    first, last = views[names[0]], views[names[-1]]
    if continues(first.laid_out((size - last.size,), (1,)), last):
        return joined([first.laid_out((size,), (1,))])
    return joined(views[name] for name in names)


class _Joined(Storage):
    """Storage whose views are runs of consecutive elements."""

    def __init__(self, vectors: list[View]) -> None:
        self._vectors, self._starts = vectors, [0, *accumulate(vector.size for vector in vectors)]

    def _pieces(self, view: View, data: memoryview) -> Iterator[tuple[View, memoryview]]:
        if not view.is_packed:
            raise ValueError("joined members are reached only in consecutive runs")
        first, data, width = view.offset, data.cast("B"), view.dtype.size
        number = bisect_right(self._starts, first) - 1
        while data:
            count = min(self._starts[number + 1] - first, len(data) // width)
            yield self._vectors[number].laid_out((count,), (1,), first - self._starts[number]), data[: count * width]
            first, data, number = first + count, data[count * width :], number + 1

    def read(self, view: View, into: memoryview) -> None:
        for part, window in self._pieces(view, into):
            part.memory.read(part, window)

    def write(self, view: View, data: memoryview) -> None:
        for part, window in self._pieces(view, data):
            part.memory.write(part, window)


def stacks(names: Iterable[str], checkpoints: Sequence[Checkpoint]) -> Iterator[list[str]]:
    """Groups the names of small members whose types and shapes are alike. Any other name is a group by itself."""
    names = list(names)
    columns = [[member and member.layout for member in map(each.members.get, names)] for each in checkpoints]
    waiting: dict[tuple[Layout | None, ...], list[str]] = {}
    for name, layouts in zip(names, zip(*columns, strict=True), strict=True):
        (stack := waiting.setdefault(layouts, [])).append(name)
        if len(stack) >= _most_stacked(layouts):
            yield waiting.pop(layouts)
    yield from waiting.values()


@lru_cache(1024)
def _most_stacked(layouts: tuple[Layout | None, ...]) -> int:
    readable = [each for each in layouts if each and each.dtype and each.is_dense and not each.refusal]
    if len(readable) < len(layouts) or not 1 < (size := prod(readable[0].shape)) <= _LARGEST_STACKED:
        return 1
    return min(_MOST_STACKED, _STACK_ELEMENTS // size)
