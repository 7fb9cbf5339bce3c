"""Contact sheets."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from tiramisu.pictures import Box, Canvas, with_channels

_GAP, _HEADER = 4, 18
_HOLE_COLOUR, _BACKGROUND = (255, 0, 255), "white"


def preview(picture: Image.Image, hole: np.ndarray | None = None) -> Image.Image:
    """Return a picture of any mode as RGB, with its `hole` in magenta."""
    canvas, shown, box = (
        Canvas(picture, hole),
        Image.new("RGB", picture.size),
        Box(0, 0, *picture.size),
    )
    Canvas(shown).write(box, with_channels(canvas.read(box)[: canvas.colours], 3))
    if hole is not None:
        shown.paste(_HOLE_COLOUR, mask=Image.fromarray(hole))
    return shown


def contact_sheet(columns: Mapping[str, Sequence[Image.Image]], side: int) -> Image.Image:
    """Return titled columns of RGB pictures of one size, scaled so that they fit `side`."""
    first = next(iter(columns.values()))
    zoom = side / max(first[0].size)
    # Small pictures grow by whole pixels, so that the sheet shows what the model made.
    zoom, resampling = (
        (int(zoom), Image.Resampling.NEAREST) if zoom >= 1 else (zoom, Image.Resampling.LANCZOS)
    )
    width, height = (max(1, round(length * zoom)) for length in first[0].size)
    size = len(columns) * (width + _GAP) + _GAP, _HEADER + len(first) * (height + _GAP)
    sheet = Image.new("RGB", size, _BACKGROUND)
    for column, (title, pictures) in enumerate(columns.items()):
        left = _GAP + column * (width + _GAP)
        ImageDraw.Draw(sheet).text((left, _GAP), title, "black")
        for row, picture in enumerate(pictures):
            top = _HEADER + row * (height + _GAP)
            sheet.paste(picture.resize((width, height), resampling), (left, top))
    return sheet
