"""The order in which the tensor-core kernel's clusters take the tiles of a product."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Tiles that run side by side come from this many rows of tiles, so that they share both factors in the L2 cache.
BAND = 8


class Tiling(NamedTuple):
    """A product and its tiles.

    Columns and K count reals, of which an element has `parts`. `side` is 1 for a lower a, and -1 for an upper one.
    """

    rows: int
    columns: int
    k: int
    tile_rows: int
    tile_columns: int
    parts: int
    side: int
    lower_only: bool
    # A tile's start and end count the elements that TMA moves, each of which holds this many terms.
    packing: int = 1


def schedule(tiling: Tiling, clusters: int, batch: int = 1) -> NDArray[np.int32]:
    """Returns a row for each tile: its top, its left, the start and end of its range of K, and its matrix.

    The clusters take turns forwards and backwards.
    """
    rows, columns, k, height, width, parts, side, lower_only, packing = tiling
    top, left = (grid.ravel() for grid in np.mgrid[0:rows:height, 0:columns:width])
    begin = top * parts if side < 0 else np.zeros_like(top)
    end = np.minimum((top + height) * parts, k) if side > 0 else np.full_like(top, k)
    from_longest = (top.max() - top if side > 0 else top) // height
    tiles = np.stack([top, left, begin // packing, end // packing], axis=1)
    tiles = tiles[np.lexsort((from_longest, left, from_longest // BAND))]
    if lower_only:
        tiles = tiles[tiles[:, 1] < (tiles[:, 0] + height) * parts]
    tiles = np.column_stack([np.tile(tiles, (batch, 1)), np.arange(batch).repeat(len(tiles))])
    if side:
        _even_out(tiles, clusters)
    return tiles.astype(np.int32)


def _even_out(tiles: NDArray[np.int64], clusters: int) -> None:
    """Within each round, the longest sum goes to the cluster that has had the least to do."""
    loads = np.zeros(clusters, np.int64)
    for start in range(0, len(tiles), clusters):
        dealt = tiles[start : start + clusters]
        turns = (loads[::-1] if start // clusters % 2 else loads)[: len(dealt)]
        dealt[np.argsort(turns, kind="stable")] = dealt[np.argsort(dealt[:, 2] - dealt[:, 3], kind="stable")]
        turns += dealt[:, 3] - dealt[:, 2]
