import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tiramisu import cli


@pytest.fixture
def run(toy, photo, hole, tmp_path, monkeypatch):
    """Runs a command beside photo.png and mask.png, and returns its error message or None."""
    monkeypatch.chdir(tmp_path)
    photo.save("photo.png")
    Image.fromarray(hole).save("mask.png")

    def call(line, models=("--model", toy[0], "--guide", toy[1], "--steps", 2)):
        monkeypatch.setattr(sys, "argv", ["tiramisu", *line.split(), *map(str, models)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return call


def changed(name, photo):
    return (np.asarray(Image.open(name)) != np.asarray(photo)).any(2)


def test_samples_and_a_sheet(run, photo, hole, capsys):
    assert not run(
        "inpaint photo.png --mask mask.png --box 12,0,16,2 -o a/b.png -n 2 --sheet s.png"
    )
    assert capsys.readouterr().out.split() == ["a/b-1.png", "a/b-2.png", "s.png"]
    hole[:2, 12:] = True
    assert np.array_equal(changed("a/b-2.png", photo), hole)
    assert Image.open("s.png").width // 384 == 4


@pytest.mark.parametrize("name", ["out.tiff", "out.webp", "OUT.BMP"])
def test_other_lossless_formats_keep_the_known_pixels(run, photo, hole, name):
    assert not run(f"inpaint photo.png --mask mask.png -o {name}")
    assert np.array_equal(changed(name, photo), hole)


def test_an_existing_output_keeps_its_symlink_and_permissions(run, photo, hole, tmp_path):
    target = tmp_path / "private.png"
    target.touch(0o600)
    (tmp_path / "out.png").symlink_to(target)
    assert not run("inpaint photo.png --mask mask.png -o out.png")
    assert np.array_equal(changed(target, photo), hole)
    assert target.stat().st_mode & 0o777 == 0o600


def test_distill_refuses_a_read_only_guide_and_the_model_directory(run, toy, tmp_path):
    config_path = shutil.copytree(toy[1], tmp_path / "guide") / "config.json"
    config_path.chmod(0o444)
    assert "read-only" in run("distill -o guide", [toy[0]])
    assert "another kind of model" in run(f"distill -o {toy[0]}/new/../unet", [toy[0]])
    assert not (toy[0] / "new").exists()


def test_the_commands_keep_color_chunks_and_drop_comments(run, photo):
    pnginfo = PngInfo()
    pnginfo.add(b"cICP", bytes([12, 13, 0, 1]))
    pnginfo.add_text("comment", "secret")
    photo.save("p3.png", pnginfo=pnginfo)
    for command in "inpaint p3.png --mask left", "fuse p3.png --keep left", "upscale p3.png":
        assert not run(f"{command} -o out.png")
        assert b"cICP\x0c\x0d\x00\x01" in Path("out.png").read_bytes()
        assert "cannot hold the color profile" in run(f"{command} -o out.tiff")
    photo.save("photo.jpg", comment="secret")
    with pytest.warns(UserWarning, match="JPEG may change"):
        assert not run("inpaint photo.jpg --mask left -o out.jpg")
    assert b"secret" not in Path("out.jpg").read_bytes() + Path("out.png").read_bytes()


def test_losses_are_announced(run):
    with pytest.warns(UserWarning, match="JPEG may change the known pixels"):
        run("inpaint photo.png --mask left -o out.jpg")
    Image.new("L", (16, 16)).save("black.png")
    with pytest.warns(UserWarning, match="nothing is filled"):
        run("inpaint photo.png --mask black.png -o out.png")


def test_fuse_upscale_and_distill(run, toy, photo, capsys):
    assert not run("fuse photo.png photo.png --keep left --keep 12,0,16,16 -o fused.png")
    assert changed("fused.png", photo).any(0).tolist() == [False] * 8 + [True] * 4 + [False] * 4
    assert not run("upscale photo.png --factor 4 -o large.png")
    assert Image.open("large.png").size == (64, 64)
    assert not run("distill -o g --samples 8 --steps 1 --latents 2 --view 8", [toy[0]])
    assert "a view of 8x8, held-out log-likelihood" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inpaint photo.png --mask left -o ./photo.png", "never overwritten"),
        ("inpaint photo.png --mask left -o link.png", "never overwritten"),
        ("inpaint photo.png --mask mask.png -o mask.png", "never overwritten"),
        ("inpaint photo.png --mask left -o out.png --sheet photo.png", "never overwritten"),
        ("inpaint a-2.png --mask left -o a.png -n 2", "never overwritten"),
        ("fuse a-2.png photo.png --keep left --keep top -o photo.png", "never overwritten"),
        ("upscale photo.png -o photo.png", "never overwritten"),
        ("inpaint photo.png --mask left -o new/../photo.png", "never overwritten"),
        ("inpaint photo.png --mask left -o new/../link.png", "never overwritten"),
        ("inpaint link.png --mask left -o hard-link.png", "never overwritten"),
        ("inpaint photo.png --mask a-2.png -o new/../a.png -n 2", "never overwritten"),
        ("inpaint photo.png --mask mask.png -o o.png --sheet new/../mask.png", "never overwritten"),
        ("fuse photo.png --keep mask.png -o new/../mask.png", "never overwritten"),
        ("upscale a-2.png -o new/../a.png -n 2", "never overwritten"),
        ("upscale photo.png -o model-link.png", "never overwritten"),
        ("inpaint photo.png --mask left -o locked-2.png", "read-only"),
        ("inpaint photo.png --mask left -o out.png --sheet new/../locked-2.png", "read-only"),
        ("fuse photo.png --keep left -o locked.png -n 2", "read-only"),
        ("upscale photo.png -o locked-2.png", "read-only"),
        ("upscale photo.png -o mask.png/out.png", "not a writable directory"),
        ("inpaint photo.png --mask left -o out.png --sheet sheet.xbm", "XBM cannot hold"),
        ("upscale photo.png -o out.gif", "GIF cannot hold the pixels"),
        ("inpaint photo.png --mask left -o out.png --sheet new/../out.png", "different names"),
        ("inpaint photo.png -o out.png", "say what to fill"),
        ("inpaint photo.png --box 1,2,3 -o out.png", "left,top,right,bottom"),
        ("inpaint photo.png --mask left -o out", "image format"),
        ("inpaint ink.tiff --mask left -o out.png", "cannot hold an image of mode CMYK"),
        ("inpaint absent.png --mask left -o out.png", "cannot read the image absent.png"),
        ("inpaint cut.png --mask left -o out.png", "cannot read the image cut.png"),
        ("fuse photo.png photo.png --keep left -o out.png", "one region for each"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(run, toy, photo, tmp_path, line, message):
    (tmp_path / "link.png").symlink_to("photo.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:200])
    (tmp_path / "hard-link.png").hardlink_to("photo.png")
    (tmp_path / "model-link.png").symlink_to(toy[0] / "model_index.json")
    photo.save("locked-2.png")
    (tmp_path / "locked-2.png").chmod(0o444)
    Image.new("RGB", photo.size, "white").save("a-2.png")
    photo.convert("CMYK").save("ink.tiff")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    error = run(line)
    assert message in error
    assert "\n" not in error
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
