"""The tables and the contact sheet."""

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from eval.inpainting.cases import Cases
from eval.inpainting.metrics import standard_error
from eval.tables import format_table
from tiramisu.masks import NAMED
from tiramisu.sheet import contact_sheet, preview

_SHEET_SIDE, _SHEET_IMAGES = 128, 2


class Scores(NamedTuple):
    """`lpips` is [masks, images], and `kid_values` [images] are KID's jackknife values."""

    lpips: Tensor
    psnr: float
    kid: float
    kid_values: Tensor
    calls: float


def summary(scores: dict[str, Scores], ours: str, seconds: dict[str, float]) -> str:
    """Differences are paired by image, so an image's six masks count as one observation."""
    header = ["Method", "LPIPS", f"less {ours}'s", "PSNR", "KID", f"less {ours}'s"]
    rows, base = [], scores[ours]
    for name, own in scores.items():
        lpips, kid = (own.lpips - base.lpips).mean(0), own.kid_values - base.kid_values
        rows.append(
            [
                name,
                f"{own.lpips.mean():.4f}",
                "" if name == ours else f"{lpips.mean():+.4f} ± {standard_error(lpips):.4f}",
                f"{own.psnr:.2f}",
                f"{own.kid:.2f}",
                "" if name == ours else f"{own.kid - base.kid:+.2f} ± {standard_error(kid):.2f}",
                f"{own.calls:.0f}",
                f"{seconds[name]:.2f}" if name in seconds else "",
            ]
        )
    return format_table([*header, "U-Net calls", "Seconds"], rows)


def by_mask(scores: dict[str, Scores]) -> str:
    rows = ([name, *(f"{x:.3f}" for x in own.lpips.mean(1))] for name, own in scores.items())
    return format_table(["LPIPS", *NAMED], rows)


def sheet(cases: Cases, made: dict[str, Tensor]) -> Image.Image:
    """Show a few images under each mask, chosen by position alone."""
    each = len(cases.images) // len(NAMED)
    rows = [
        mask * each + (mask * _SHEET_IMAGES + i) % each
        for mask in range(len(NAMED))
        for i in range(_SHEET_IMAGES)
    ]

    def pictures(images: Tensor) -> list[Image.Image]:
        levels = ((images[rows] + 1) * 127.5).round().to("cpu", torch.uint8)
        return [Image.fromarray(array) for array in levels.permute(0, 2, 3, 1).numpy()]

    originals, holes = pictures(cases.images), cases.holes[rows, 0].cpu().numpy()
    columns = {"original": originals, "input": list(map(preview, originals, holes))}
    return contact_sheet(columns | {name: pictures(x) for name, x in made.items()}, _SHEET_SIDE)
