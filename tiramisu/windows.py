"""Which parts of a photo the model is shown, to fill a hole of any size."""

import math
from typing import NamedTuple

import numpy as np

from tiramisu.pictures import Box

MOST_WINDOWS = 256
# One window is used unless several would be more than this many times sharper.
_WORTH_TILING = 2


class Window(NamedTuple):
    """The model sees `frame`, and the hole is filled inside `core`."""

    frame: Box
    core: Box


def plan(hole: np.ndarray, size: tuple[int, int]) -> list[list[Window]]:
    """Return rounds of windows for a model of that `size`; each round sees the earlier fills.

    A compact hole gets one window of twice its extent. Thin or scattered holes get a grid of
    windows of twice their thickness, so that a scratch is mended at the photo's own resolution.
    """
    if not hole.any():
        return []
    rows, columns = (np.flatnonzero(hole.any(axis)).tolist() for axis in (1, 0))
    bounds = Box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
    inside, photo = hole[bounds.slices], (hole.shape[1], hole.shape[0])
    whole = max(1, *(min(2 * inside.shape[1 - i], photo[i]) / size[i] for i in (0, 1)))
    zoom = max(1, 2 * _thickness(inside) / min(size))
    while whole > _WORTH_TILING * zoom:
        width, height = (math.ceil(side * zoom / 2) for side in size)
        strips = np.logical_or.reduceat(inside, range(0, inside.shape[0], height), 0)
        cells = np.argwhere(np.logical_or.reduceat(strips, range(0, inside.shape[1], width), 1))
        if len(cells) <= MOST_WINDOWS:
            # Neighbours fall in different rounds, so that their fills join up.
            rounds: dict[tuple[int, int], list[Window]] = {}
            for row, column in cells.tolist():
                left, top = bounds.left + column * width, bounds.top + row * height
                right, bottom = min(left + width, bounds.right), min(top + height, bounds.bottom)
                window = around(Box(left, top, right, bottom), size, zoom, photo)
                rounds.setdefault((row % 2, column % 2), []).append(window)
            return list(rounds.values())
        zoom *= 1.25
    return [[around(bounds, size, whole, photo)]]


def around(core: Box, size: tuple[int, int], zoom: float, photo: tuple[int, int]) -> Window:
    """Centre a frame of `zoom` times `size` on `core`, and move or cut it to fit the photo."""
    sides = [min(round(side * zoom), most) for side, most in zip(size, photo, strict=True)]
    left, top = (
        min(max((core[i] + core[i + 2] - sides[i]) // 2, 0), photo[i] - sides[i]) for i in (0, 1)
    )
    return Window(Box(left, top, left + sides[0], top + sides[1]), core)


def tiles(photo: tuple[int, int], size: tuple[int, int]) -> list[Window]:
    """Cover a photo with windows of that `size`, whose cores leave a margin of context."""
    width, height = (
        most if most <= side else max(1, side * 3 // 4)
        for side, most in zip(size, photo, strict=True)
    )
    return [
        around(Box(x, y, min(x + width, photo[0]), min(y + height, photo[1])), size, 1, photo)
        for y in range(0, photo[1], height)
        for x in range(0, photo[0], width)
    ]


def _thickness(hole: np.ndarray) -> int:
    """Return the side of the largest square inside the hole, rounded down by a fifth at most."""
    side = 1
    while True:
        more = max(1, side // 4)
        hole = hole[more:] & hole[:-more]
        hole = hole[:, more:] & hole[:, :-more]
        if not hole.any():
            return side
        side += more
