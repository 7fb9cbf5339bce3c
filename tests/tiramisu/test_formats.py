"""Bit depth, inks, palettes and metadata are kept exactly, or the file is refused."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo
from PIL.TiffImagePlugin import SAMPLEFORMAT

from tiramisu.encoding import save_image, validate_format
from tiramisu.image_files import load_image
from tiramisu.pictures import Box, Canvas

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Swapping two tag signatures swaps the red and green primaries.
SWAPPED_PROFILE = (
    SRGB_PROFILE.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ").replace(b"temp", b"gXYZ")
)
COLOR_CHUNKS = {
    b"gAMA": struct.pack(">I", 100_000),
    b"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000),
    b"cICP": bytes([12, 13, 0, 1]),
    b"sRGB": bytes([1]),
}


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def encode_16_bit_png(color_type, channel_count, value=1):
    rows = (b"\0" + struct.pack(">H", value) * 16 * channel_count) * 16
    header = struct.pack(">IIBBBBB", 16, 16, 16, color_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks, chunks.values()))


def encode_deep_files():
    """Return files by suffix; in those that Pillow cannot write, only the header is changed."""
    image = Image.new("RGB", (16, 16))
    jpeg2000 = encode_image(image, "JPEG2000", no_jp2=True)
    return {
        "rgb.png": encode_16_bit_png(2, 3),
        "la.png": encode_16_bit_png(4, 2),
        "rgba.png": encode_16_bit_png(6, 4),
        "ppm": b"P6\n# comment\n16 16\n1023\n" + bytes(1536),
        "sgi": encode_image(image, "SGI", bpc=2),
        "tiff": encode_image(image, "TIFF").replace(b"\x08\0" * 3, b"\x10\0" * 3) + bytes(768),
        "j2k": jpeg2000.replace(b"\x07\x01\x01" * 3, b"\x0f\x01\x01" * 3),
    }


@pytest.mark.parametrize("suffix", encode_deep_files())
def test_more_than_8_bits_of_color_are_refused(painter, tmp_path, suffix):
    path = tmp_path / f"deep.{suffix}"
    path.write_bytes(encode_deep_files()[suffix])
    for source in path, Image.open(io.BytesIO(path.read_bytes())):
        with pytest.raises(ValueError, match=r"has 1[06]-bit channels"):
            painter.inpaint(source, "left")
    assert load_image(path, exact_depth=False).size == (16, 16)


def test_a_tiff_that_pillow_would_misread_is_refused():
    signed = encode_image(Image.new("L", (4, 4), 200), "TIFF", tiffinfo={SAMPLEFORMAT: 2})
    with pytest.raises(ValueError, match="outside the range"):
        load_image(Image.open(io.BytesIO(signed)))
    with pytest.raises(ValueError, match="extra channels"):
        load_image(Image.open(io.BytesIO(encode_image(Image.new("RGBX", (4, 4)), "TIFF"))))


@pytest.mark.parametrize(
    ("primaries", "expected"), [(1, None), (12, bytes([12, 13, 0, 1]))], ids=["sRGB", "P3"]
)
def test_avif_color_space_is_read(photo, primaries, expected):
    content = encode_image(photo, "AVIF").replace(b"nclx\0\1", b"nclx\0" + bytes([primaries]))
    assert load_image(Image.open(io.BytesIO(content))).info.get("cicp") == expected


def test_a_16_bit_color_mask_is_read_unless_its_marks_would_be_lost(painter, photo, tmp_path):
    path = tmp_path / "mask.png"
    path.write_bytes(encode_16_bit_png(2, 3, 65535))
    assert painter.guess(photo, path).tobytes() == painter.guess(photo, (0, 0, 16, 16)).tobytes()
    path.write_bytes(encode_16_bit_png(2, 3, 1))
    with pytest.raises(ValueError, match="16-bit channels"):
        painter.guess(photo, path)


@pytest.mark.parametrize("suffix", ["gif", "png", "tiff", "webp"])
def test_a_file_of_several_frames_is_refused_but_an_open_frame_is_read(photo, tmp_path, suffix):
    path = tmp_path / f"frames.{suffix}"
    photo.save(path, save_all=True, append_images=[photo.rotate(90)])
    with pytest.raises(ValueError, match="has 2 frames"):
        load_image(path)
    with Image.open(path) as image:
        image.seek(1)
        assert load_image(image).tobytes() == image.tobytes()


@pytest.mark.parametrize("inks", [(0, 0, 0, 200), (150, 100, 100, 255), (90, 0, 40, 60), (0,) * 4])
def test_a_flat_cmyk_image_is_filled_with_its_own_inks(painter, hole, inks, monkeypatch):
    """The denoiser is exact here, so any difference comes from the color conversion."""
    image = Image.new("CMYK", (16, 16), inks)
    clean = Canvas(image.convert("RGB")).read(Box(0, 0, 16, 16))
    monkeypatch.setattr(painter.diffusion, "denoise", lambda z, _: clean.expand_as(z))
    options = {"steps": 2, "strength": 0}
    for result in painter.inpaint(image, hole, **options), painter.upscale(image, **options):
        assert np.abs(np.asarray(result, int) - inks).max() <= 1


def test_cmyk_conversion_round_trips_every_mix():
    pixels = np.random.default_rng(0).choice([0, 1, 77, 200, 254, 255], (40, 40, 4))
    source = Image.frombytes("CMYK", (40, 40), pixels.astype(np.uint8).tobytes())
    target = Image.new("CMYK", source.size)
    box = Box(0, 0, 40, 40)
    values = Canvas(source).read(box)
    Canvas(target).write(box, values)
    assert target.tobytes() == source.tobytes()
    rgb = (values[:3].movedim(0, 2).numpy() + 1) * 127.5
    assert np.abs(rgb - np.asarray(source.convert("RGB"))).max() <= 1


@pytest.mark.parametrize("chunk_type", COLOR_CHUNKS)
def test_png_color_chunks_survive_the_results_own_save(painter, photo, tmp_path, chunk_type):
    chunk = encode_chunk(chunk_type, COLOR_CHUNKS[chunk_type])
    content = encode_image(photo, "PNG")
    path = tmp_path / "photo.png"
    path.write_bytes(content[:33] + chunk + content[33:])
    pnginfo = PngInfo()
    pnginfo.add_text("Author", "the caller")
    with Image.open(path) as image:
        image.load()
        results = painter.guess(image, "left"), painter.upscale(path, steps=1)
    for result in results:
        saved = encode_image(result, "PNG", pnginfo=pnginfo)
        assert chunk in saved
        assert b"the caller" in saved


def test_results_carry_no_descriptive_metadata(painter, photo):
    exif = Image.Exif()
    exif[270] = "secret"
    options = {"comment": "secret", "exif": exif, "xmp": b"secret", "icc_profile": SRGB_PROFILE}
    image = Image.open(io.BytesIO(encode_image(photo, "JPEG", dpi=(300, 300), **options)))
    for result in painter.guess(image, "left"), painter.upscale(image, steps=1):
        assert result.info == {"icc_profile": SRGB_PROFILE, "dpi": (300, 300)}
        for image_format in "JPEG", "GIF", "TIFF", "AVIF":
            assert b"secret" not in encode_image(result, image_format)
        assert SRGB_PROFILE in encode_image(result, "JPEG")


@pytest.mark.parametrize("mode", ["P", "PA"])
def test_palette_colors_under_the_hole_are_removed(painter, photo, hole, mode):
    results = []
    for hidden_color in (1, 254, 3), (130, 120, 110):
        image = photo.quantize(20)
        image.putpalette([*image.getpalette()[:60], *hidden_color])
        image.paste(20, mask=Image.fromarray(hole))
        results.append(painter.guess(image.convert(mode), hole))
        assert list(hidden_color) not in np.reshape(results[-1].getpalette(), (-1, 3)).tolist()
        actual, expected = (np.asarray(x.convert("RGB"))[~hole] for x in (results[-1], image))
        assert np.array_equal(actual, expected)
    assert results[0] == results[1]
    everything = painter.inpaint(image, np.ones_like(hole), steps=1)
    assert list(hidden_color) not in np.reshape(everything.getpalette(), (-1, 3)).tolist()
    assert len(everything.convert("RGB").getcolors()) > 1


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "I;16"])
def test_a_transparent_color_key_is_kept_and_interpolated(painter, photo, mode, tmp_path):
    image = photo.quantize(20) if mode == "P" else photo.convert("RGB" if mode == "RGB" else "L")
    image = image.convert(mode)
    key = {"P": 3, "RGB": (0, 0, 0)}.get(mode, 0)
    if mode == "P":
        image = image.point([0 if index == key else index for index in range(256)])
    image.paste(key, (0, 0, 8, 16))
    image.info["transparency"] = key
    filled = painter.inpaint(image, (4, 4, 12, 6), steps=2)
    for result in filled, painter.upscale(image, steps=2):
        save_image(result, tmp_path / "out.png")
        with Image.open(tmp_path / "out.png") as saved:
            is_transparent = (np.atleast_3d(saved) == saved.info["transparency"]).all(2)
        assert is_transparent[:, : result.width // 2 - 1].all()
        assert not is_transparent[:, result.width // 2 + 1 :].any()


def test_a_fully_masked_rgba_image_becomes_opaque(painter, photo):
    result = painter.guess(photo.convert("RGBA"), (0, 0, 16, 16))
    assert result.getchannel("A").getextrema() == (255, 255)


def test_fusing_refuses_images_in_different_color_spaces(painter, photo):
    def fuse_with(other):
        return painter.fuse([photo, other], ["left", "top"], steps=1)

    tagged = photo.copy()
    tagged.info["icc_profile"] = SRGB_PROFILE
    assert fuse_with(tagged).tobytes() == fuse_with(photo).tobytes()
    for info in {"icc_profile": SWAPPED_PROFILE}, {"gamma": 1.0}:
        tagged.info = info
        with pytest.raises(ValueError, match="differ in color profile, at image 2"):
            fuse_with(tagged)
    with pytest.raises(ValueError, match="CMYK, RGB"):
        fuse_with(photo.convert("CMYK"))


@pytest.mark.parametrize(
    ("mode", "info", "suffix", "message"),
    [
        ("RGBA", {}, "ppm", "transparency"),
        ("RGB", {"transparency": (200, 0, 0)}, "jpg", "transparency"),
        ("I;16", {}, "webp", "bit depth"),
        ("CMYK", {}, "webp", "inks"),
        ("RGB", {"icc_profile": SWAPPED_PROFILE}, "ppm", "color profile"),
        ("RGB", {"gamma": 1.0}, "jpg", "color profile"),
    ],
)
def test_a_format_that_would_lose_data_is_refused(tmp_path, mode, info, suffix, message):
    image = Image.new(mode, (16, 16), 200)
    image.info = info
    for function in validate_format, save_image:
        with pytest.raises(ValueError, match=f"cannot hold the {message}"):
            function(image, tmp_path / f"out.{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["png", "tiff", "bmp", "webp", "ppm", "tga", "jp2", "ico"])
def test_srgb_images_are_written_exactly_whatever_their_source_compression(photo, tmp_path, suffix):
    photo.info = {"icc_profile": SRGB_PROFILE, "gamma": 0.45455, "compression": "jpeg"}
    path = tmp_path / f"out.{suffix}"
    save_image(photo, path)
    assert load_image(path).convert("RGB").tobytes() == photo.tobytes()


@pytest.mark.parametrize("mode", ["1", "LA", "P", "CMYK", "YCbCr", "I;16", "I", "F"])
def test_tiff_holds_every_mode(painter, photo, tmp_path, mode):
    image = photo.convert("L").convert(mode)
    path = tmp_path / "out.tiff"
    validate_format(image, path)
    result = painter.guess(image, "left")
    save_image(result, path)
    with Image.open(path) as saved:
        assert (saved.mode, saved.tobytes()) == (mode, result.tobytes())
