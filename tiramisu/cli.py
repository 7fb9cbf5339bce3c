"""The `tiramisu` command."""

import re
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tiramisu
from pc_core.checks import validate_integer
from pc_core.commands import Device, DistillSeed, Dtype, Epochs, Guide, GuideFolder, make_app, run
from pc_core.launch import is_first_process
from tiramisu.outputs import get_numbered_paths, validate_outputs
from tiramisu.settings import MODEL, MOST_SAMPLES, Distilling, Steering

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image

    from tiramisu.painter import Painter

_SHEET_SIDE = 384
_NAMES = "left, top, expand1, expand2, v-strip or h-strip, each named for the part that it keeps"

_Photo = Annotated[Path, Argument(help="An image of any size and mode.")]
_Output = Annotated[Path, Option("--output", "-o", help="The result; with -n, NAME-1.png and on.")]
_Count = Annotated[int, Option("-n", help="The number of samples.")]
_Sheet = Annotated[Path | None, Option(help="Also write the input, guess and samples in a row.")]
_Seed = Annotated[int, Option(help="Another seed gives other samples.")]
_Steps = Annotated[int, Option(help="The calls of the U-Net.")]
_Strength = Annotated[float, Option(help="How hard the circuit steers; 0 leaves it out.")]
_Method = Annotated[str, Option(help="correction or geometric.")]
_StartNoise = Annotated[
    float | None, Option(help="More gives more varied fills. By default 3 for a 32-pixel model.")
]
_Model = Annotated[str, Option(help="A hub id or a folder.")]

app = make_app("Inpaint with a diffusion model, steered by a probabilistic circuit.")


@app.command()
def inpaint(
    photo: _Photo,
    output: _Output,
    mask: Annotated[
        str | None, Option(help=f"A picture that is white where to fill, or {_NAMES}.")
    ] = None,
    box: Annotated[
        list[str] | None,
        Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="A rectangle to fill; may be repeated."),
    ] = None,
    n: _Count = 1,
    sheet: _Sheet = None,
    seed: _Seed = 0,
    steps: _Steps = Steering.steps,
    strength: _Strength = Steering.strength,
    method: _Method = Steering.method,
    start_noise: _StartNoise = None,
    model: _Model = MODEL,
    guide: Guide = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Fill a hole in a photo."""
    options = asdict(Steering(steps, strength, method, start_noise))
    masks = [*([] if mask is None else [mask]), *map(_box, box or ())]
    if not masks:
        raise ValueError("say what to fill, with --mask FILE, --mask left or --box 8,8,24,24")
    from tiramisu.image_files import load_image
    from tiramisu.masks import read_mask

    picture = load_image(photo)
    hole = read_mask(masks[0], picture.size, picture)
    for other in masks[1:]:
        hole |= read_mask(other, picture.size)
    if not hole.any():
        warnings.warn("the mask marks no pixel, so nothing is filled", stacklevel=1)
    targets = _plan_outputs(output, n, sheet, picture, [photo, mask, model, guide])
    painter = _load(model, guide, device, dtype)
    samples = painter.inpaint(picture, hole, n=n, seed=seed, **options)
    _write(samples, targets, sheet, painter, picture, hole)


@app.command()
def fuse(
    photos: Annotated[list[Path], Argument(help="Images of one size.")],
    output: _Output,
    keep: Annotated[
        list[str],
        Option(
            help="Once for each image, in order: a picture that is white where to keep it, "
            f"LEFT,TOP,RIGHT,BOTTOM, or {_NAMES}."
        ),
    ],
    n: _Count = 1,
    sheet: _Sheet = None,
    seed: _Seed = 0,
    steps: _Steps = Steering.steps,
    strength: _Strength = Steering.strength,
    method: _Method = Steering.method,
    start_noise: _StartNoise = None,
    model: _Model = MODEL,
    guide: Guide = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Join regions of several images into one."""
    options = asdict(Steering(steps, strength, method, start_noise))
    from tiramisu.fusion import collage

    regions = [_box(text) if "," in text and not Path(text).exists() else text for text in keep]
    picture, hole = collage(photos, regions)
    targets = _plan_outputs(output, n, sheet, picture, [*photos, *keep, model, guide])
    painter = _load(model, guide, device, dtype)
    samples = painter.inpaint(picture, hole, n=n, seed=seed, **options)
    _write(samples, targets, sheet, painter, picture, hole)


@app.command()
def upscale(
    photo: _Photo,
    output: _Output,
    factor: Annotated[int, Option(help="How many times wider and higher.")] = 2,
    n: _Count = 1,
    seed: _Seed = 0,
    steps: _Steps = Steering.steps,
    strength: _Strength = Steering.strength,
    method: _Method = Steering.method,
    start_noise: _StartNoise = None,
    model: _Model = MODEL,
    guide: Guide = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Enlarge a small image, inventing the detail."""
    options = asdict(Steering(steps, strength, method, start_noise))
    from tiramisu.image_files import load_image

    picture = load_image(photo)
    targets = _plan_outputs(output, n, None, picture, [photo, model, guide], factor)
    painter = _load(model, guide, device, dtype)
    _save(painter.upscale(picture, factor, n=n, seed=seed, **options), targets)


@app.command()
def distill(
    model: Annotated[str, Argument(help="A diffusion model: a hub id or a folder.")],
    output: GuideFolder,
    images: Annotated[
        Path | None, Option(help="A folder of pictures to fit, in place of the model's samples.")
    ] = None,
    samples: Annotated[int, Option(help="The most images to use.")] = Distilling.samples,
    steps: Annotated[int, Option(help="The calls of the U-Net for a sample.")] = Distilling.steps,
    batch_size: Annotated[int, Option(help="The images in a shard.")] = Distilling.batch_size,
    view: Annotated[int, Option(help="The largest side that the circuit sees.")] = Distilling.view,
    latents: Annotated[int, Option(help="The circuit's units.")] = Distilling.latents,
    epochs: Epochs = Distilling.epochs,
    seed: DistillSeed = Distilling.seed,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Distil a guide from a diffusion model. Run it again to resume."""
    options = asdict(Distilling(samples, steps, batch_size, view, latents, epochs, seed))
    guide = tiramisu.distill(model, output, images=images, device=device, dtype=dtype, **options)
    if is_first_process():
        print(
            f"{output}: a view of {guide.shape[2]}x{guide.shape[1]}, held-out log-likelihood "
            f"{guide.metadata['held_out_log_prob']:.3f} nats a dimension"
        )


def _box(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d+(\s*[,\s]\s*\d+){3}\s*", text):
        raise ValueError(f"a box is left,top,right,bottom in pixels, as in 8,8,24,24, not {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _plan_outputs(
    output: Path,
    n: int,
    sheet: Path | None,
    picture: "Image",
    inputs: list[str | Path | None],
    factor: int = 1,
) -> list[Path]:
    """Return the paths of the `n` samples, after validating them and `sheet`."""
    from PIL import Image

    from tiramisu.encoding import encode_image, validate_format

    validate_integer("n", n, 1, MOST_SAMPLES)
    targets = get_numbered_paths(output, n)
    validate_outputs(targets if sheet is None else [*targets, sheet], inputs)
    validate_format(picture, output, max(1, factor))
    if sheet is not None:
        encode_image(Image.new("RGB", (1, 1)), sheet)
    return targets


def _load(model: str, guide: str | None, device: str | None, dtype: str | None) -> "Painter":
    painter = tiramisu.load(model, guide=guide, device=device, dtype=dtype)
    painter.progress = True
    return painter


def _save(pictures: list["Image"], targets: list[Path], verify: bool = True) -> None:
    from tiramisu.encoding import save_image

    for picture, target in zip(pictures, targets, strict=True):
        save_image(picture, target, verify=verify)
        print(target)


def _write(
    samples: list["Image"],
    targets: list[Path],
    sheet: Path | None,
    painter: "Painter",
    picture: "Image",
    hole: "ndarray",
) -> None:
    from tiramisu.sheet import contact_sheet, preview

    _save(samples, targets)
    if sheet is not None:
        columns = {"input": [preview(picture, hole)]}
        if painter.guide is not None:
            with warnings.catch_warnings(action="ignore"):
                columns["the circuit's guess"] = [preview(painter.guess(picture, hole))]
        columns |= {f"sample {i}": [preview(sample)] for i, sample in enumerate(samples, 1)}
        _save([contact_sheet(columns, _SHEET_SIDE)], [sheet], verify=False)


def main() -> None:
    # diffusers passes huggingface_hub an argument that it warns about.
    warnings.filterwarnings("ignore", module="huggingface_hub")
    run(app, "tiramisu", user_error=ValueError)
