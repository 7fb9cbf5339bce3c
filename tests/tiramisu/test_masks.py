"""Which pixels a mask marks."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter

from tests.tiramisu.toys import waves
from tiramisu.fusion import collage
from tiramisu.masks import read_mask

SIZE = 16, 16
ROWS, COLUMNS = np.mgrid[:16, :16]
SQUARE = (abs(ROWS - 7) < 3) & (abs(COLUMNS - 7) < 3)
QUADRANT = (ROWS < 8) & (COLUMNS < 8)
INTERIOR = (abs(ROWS - 7.5) < 7) & (abs(COLUMNS - 7.5) < 7)
STROKES = (abs(ROWS - COLUMNS) < 2) | (ROWS == 12)
PAGE = np.where(ROWS % 4 == 0, 0, 255)[..., None]
PHOTO = waves(16, 16, 0)


def make_layer(colors, is_opaque, alpha=255, hidden_color=0):
    colors = np.where(is_opaque[..., None], np.broadcast_to(colors, (16, 16, 3)), hidden_color)
    return Image.fromarray(np.dstack([colors, is_opaque * alpha]).astype(np.uint8))


def forms(hole):
    grey = Image.fromarray(hole.astype(np.uint8) * 255)
    ringing = np.random.default_rng(0).integers(0, 4, hole.shape)
    return [
        hole.astype(int),
        hole.astype(np.uint8) * 255,
        hole.astype(np.uint16) * 65535,
        hole * 0.9 + 0.05,
        hole * 255.0,
        np.where(hole, 255 - ringing, ringing).astype(np.uint8),
        torch.tensor(hole)[None],
        torch.tensor(hole)[None, None],
        torch.tensor(hole)[None, ..., None],
        torch.tensor(hole).expand(1, 3, -1, -1),
        torch.tensor(hole, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(hole).to(torch.float8_e4m3fn),
        *(hole * level for level in (2, 38, 100, 1000, 0.3)),
        hole * 126 + ringing,
        hole * 2.0 - 1,
        np.where(hole[..., None], [253, 231, 37], [68, 1, 84]),
        Image.fromarray(hole.astype(np.uint8)),
        Image.fromarray(hole.astype(np.uint16) * 65535),
        Image.fromarray(hole[..., None] * np.uint8([255, 0, 0])),
        *(grey.convert(mode) for mode in ("1", "L", "P", "RGB", "RGBA", "LA")),
        (2, 4, 10, 12),
    ]


def test_every_form_of_a_mask_is_the_same(hole):
    for mask in forms(hole):
        assert np.array_equal(read_mask(mask, (16, 16)), hole), mask


@pytest.mark.parametrize("region", [SQUARE, QUADRANT, STROKES])
@pytest.mark.parametrize("hidden_color", [0, 255])
def test_an_erased_part_is_marked(region, hidden_color):
    for colors in PAGE, PHOTO, 255, 0, (200, 30, 30):
        mask = make_layer(colors, ~region, hidden_color=hidden_color)
        assert np.array_equal(read_mask(mask, SIZE), region)


@pytest.mark.parametrize("region", [SQUARE, STROKES, INTERIOR])
@pytest.mark.parametrize("alpha", [255, 100])
def test_strokes_on_a_transparent_layer_are_marked(region, alpha):
    two_colors = np.where(ROWS[..., None] < 8, (255, 0, 0), (0, 0, 90))
    for colors in 255, 0, 100, (255, 0, 0), two_colors:
        layer = make_layer(colors, region, alpha)
        for mask in layer, layer.convert("LA"), layer.quantize(), np.asarray(layer) / 255:
            assert np.array_equal(read_mask(mask, SIZE, Image.fromarray(PHOTO)), region)


@pytest.mark.parametrize("colors", [PHOTO, PAGE, 255 - PAGE])
@pytest.mark.parametrize("region", [~SQUARE, COLUMNS < 8, SQUARE])
def test_an_erased_copy_of_the_image_is_recognized_at_any_extent(colors, region):
    image = make_layer(colors, np.ones_like(region)).convert("RGB")
    assert np.array_equal(read_mask(make_layer(colors, ~region), SIZE, image), region)


def test_fusing_keeps_the_opaque_part_of_a_cutout():
    for colors, region in (PHOTO, SQUARE), (PHOTO, ~SQUARE), (255, ~QUADRANT), (0, STROKES):
        _, hole = collage([Image.fromarray(PHOTO)], [make_layer(colors, region)])
        assert np.array_equal(hole, ~region)


@pytest.mark.parametrize("radius", [1, 6])
def test_a_feathered_mask_is_cut_at_half_scale(radius):
    mask = Image.new("RGB", (80, 80))
    ImageDraw.Draw(mask).rectangle((20, 20, 60, 60), (255, 120, 40))
    mask = mask.filter(ImageFilter.GaussianBlur(radius))
    for source in mask, mask.getchannel("R"):
        assert np.array_equal(read_mask(source, mask.size), np.asarray(mask)[..., 0] >= 128)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (make_layer(255, ROWS < 0), "transparent all over"),
        (make_layer(255, COLUMNS < 8), "could each be the background"),
        (make_layer(255 - PAGE, ~SQUARE), "both marks on black and a transparent part"),
        (make_layer(PAGE, SQUARE), "the rest is not strokes"),
        (make_layer(PHOTO, SQUARE), "the rest is not strokes"),
        (np.dstack([ROWS * 0 + 255, 255 - 60 * SQUARE]), "no part of it is clearly transparent"),
        (np.where(SQUARE[..., None], (255, 0, 0), 255), "no dark part"),
        (np.where(ROWS > 12, 255, SQUARE * 100), "value 100 beside brighter marks"),
        (np.where(ROWS > 12, 2, SQUARE), "only from 0 to 2"),
        (PHOTO // 2 + 20, "photograph"),
        (torch.zeros(2, 1, 16, 16), r"shape \(2, 1, 16, 16\)"),
    ],
)
def test_an_ambiguous_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        read_mask(mask, SIZE)
