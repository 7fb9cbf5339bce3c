"""Masks and photos as people have them."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.tiramisu.toys import waves
from tiramisu.masks import NAMED, read_mask
from tiramisu.windows import MOST_WINDOWS, plan

pytestmark = pytest.mark.filterwarnings("ignore:the fill will be")


def in_mode(width, height, mode, seed=0):
    picture = Image.fromarray(waves(width, height, seed))
    if mode in ("I;16", "I;16B", "I", "F"):
        grey = np.asarray(picture)[..., 0].astype(int)
        kinds = {"I;16": "<u2", "I;16B": ">u2", "I": "i4", "F": "f4"}
        values = grey / 255 if mode == "F" else grey * 256 + 7
        return Image.frombytes(mode, picture.size, values.astype(kinds[mode]).tobytes())
    return picture.quantize(200).convert(mode) if mode in ("P", "PA") else picture.convert(mode)


def test_named_masks_keep_the_benchmark_regions():
    kept = {name: np.argwhere(~read_mask(name, (256, 256))) for name in NAMED}
    assert {name: [*x.min(0), *x.max(0) + 1] for name, x in kept.items()} == {
        "left": [0, 0, 256, 128],
        "top": [0, 0, 128, 256],
        "expand1": [96, 96, 160, 160],
        "expand2": [64, 64, 128, 128],
        "v-strip": [72, 120, 164, 136],
        "h-strip": [120, 72, 136, 164],
    }


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B", "I", "F"]
)
@pytest.mark.parametrize("size", [(16, 16), (43, 21), (7, 5)])
def test_size_mode_and_known_pixels_stay_and_the_hole_is_never_read(painter, mode, size):
    picture, hole = in_mode(*size, mode), np.zeros(size[::-1], bool)
    hole[2:14, 3:12] = True
    other, before = picture.copy(), picture.tobytes()
    other.paste(in_mode(*size, mode, seed=1), None, Image.fromarray(hole))
    if "A" in mode:
        other.putalpha(Image.fromarray(~hole))
    first, second = (painter.inpaint(x, hole, steps=2) for x in (picture, other))
    assert (first.size, first.mode) == (size, mode)
    assert np.array_equal(np.asarray(first)[~hole], np.asarray(picture)[~hole])
    assert not np.array_equal(np.asarray(first)[hole], np.asarray(other)[hole])
    assert first.tobytes() == second.tobytes()
    assert picture.tobytes() == before


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "CMYK", "I;16", "I;16B", "F"])
@pytest.mark.parametrize("box", [(300, 0, 301, 427), (200, 100, 206, 106)])
def test_a_thin_hole_in_a_large_photo_is_filled_with_about_what_was_there(painter, mode, box):
    picture = in_mode(640, 427, mode)
    guess = painter.guess(picture, box)
    found, true = (
        np.asarray((x.convert("RGB") if mode == "P" else x).crop(box), float)
        for x in (guess, picture)
    )
    white = {"F": 1, "I;16": 65535, "I;16B": 65535}.get(mode, 255)
    assert np.abs(found - true).mean() < 0.05 * white


def test_a_fill_avoids_the_transparent_entry_of_a_palette(painter, hole):
    picture = Image.fromarray(np.where(hole, 0, 1).astype(np.uint8), "P")
    picture.putpalette([90, 90, 90, 90, 90, 90, 250, 0, 0])
    picture.info["transparency"] = 0
    assert np.asarray(painter.inpaint(picture, hole, steps=2).convert("RGBA"))[..., 3].all()


def test_an_empty_mask_changes_nothing_and_a_full_one_everything(painter, photo):
    assert painter.inpaint(photo, np.zeros((16, 16))).tobytes() == photo.tobytes()
    black, everything = Image.new("RGB", (16, 16)), np.ones((16, 16))
    first, second = painter.inpaint([photo, black], everything, steps=2)
    assert first.tobytes() == second.tobytes() != black.tobytes()


def test_a_mask_is_drawn_on_the_upright_view(painter):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.fromarray(waves(40, 24, 0)).save(file, "JPEG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    result = painter.inpaint(Image.open(file), (0, 30, 8, 38), steps=2)
    changed = np.argwhere((np.asarray(result) != upright).any(2))
    assert [*changed.min(0), *changed.max(0)] == [30, 0, 37, 7]
    assert 274 not in result.getexif()


def test_a_coarse_fill_is_announced(painter):
    with pytest.warns(UserWarning, match="10 times coarser"):
        painter.inpaint(in_mode(300, 200, "RGB"), (100, 50, 180, 130), steps=1)


@settings(max_examples=60)
@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 40), st.integers(0, 999))
def test_windows_fill_each_pixel_once_from_inside_the_photo(width, height, boxes, seed):
    random, hole = np.random.default_rng(seed), np.zeros((height, width), bool)
    for _ in range(boxes):
        y, x = random.integers((height, width))
        hole[y : y + random.integers(1, 5), x : x + random.integers(1, 200)] = True
    windows, filled = sum(plan(hole, (16, 12)), []), np.zeros(hole.shape, int)  # noqa: RUF017
    for frame, core in windows:
        assert 0 <= frame.left <= core.left < core.right <= frame.right <= width
        assert 0 <= frame.top <= core.top < core.bottom <= frame.bottom <= height
        filled[core.slices] += 1
    assert (filled[hole] == 1).all()
    assert len(windows) <= MOST_WINDOWS


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (np.zeros((9, 20)), {}, "mask is 20x9, but the image is 16x16"),
        ("lefft", {}, "neither a file nor one of left"),
        ((4, 4, 20, 8), {}, "inside an image of 16x16"),
        (np.full((16, 16), np.nan), {}, "not finite"),
        (None, {}, "a mask must be"),
        ("left", {"steps": 0}, "steps"),
        ("left", {"steps": 1001}, "steps must be from 1 to 1000"),
        ("left", {"strength": -1}, "strength"),
        ("left", {"method": "best"}, "correction or geometric"),
        ("left", {"start_noise": 0}, "start_noise"),
        ("left", {"prompt": "x"}, "unknown argument 'prompt'; the options are steps, strength"),
        ("left", {"n": 0}, "n must be"),
        ("left", {"seed": 1.5}, "seed must be"),
    ],
)
def test_mistakes_are_named(painter, photo, mask, options, message):
    with pytest.raises(ValueError, match=message):
        painter.inpaint(photo, mask, **options)
