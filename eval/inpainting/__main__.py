"""python -m eval.inpainting: docs/inpainting-benchmark.md explains the figures."""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor

import tiramisu
from eval.inpainting import metrics, report, timing
from eval.inpainting.cases import Cases, load_images, under_each_mask
from eval.inpainting.gaussian import FullGaussian
from eval.inpainting.methods import BASELINES, OURS, UNGUIDED, with_circuits
from eval.inpainting.runner import Outcome, Runner
from eval.tables import format_table
from pc_core.files import write_atomically
from tiramisu.distillation.corpus import gather, jittered
from tiramisu.encoding import save_image
from tiramisu.guide import Guide
from tiramisu.masks import NAMED
from tiramisu.settings import MODEL, Distilling, Steering

_IMAGES, _TEST_IMAGES, _TUNING_IMAGES = 64, 1000, 48


def _arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m eval.inpainting", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="an unconditional model of RGB pixels")
    add("--guide", help="by default the model's bundled guide")
    add("--data", type=Path, help="has train/ and test/ with pictures, or cifar10/*.npz")
    add("--images", type=int, default=_IMAGES, help="test images under each mask")
    add("--steps", type=int, default=Steering.steps)
    add("--samples", type=int, default=Distilling.samples, help="to fit the single Gaussian to")
    add(
        "--only",
        nargs="+",
        metavar="METHOD",
        help="run these beside tiramisu, at strengths 1 and 0",
    )
    add("--tune", action="store_true", help="first choose the settings on training images")
    add("--no-timing", action="store_true")
    add("--output", type=Path, default=Path("inpainting-results"), help="also holds the progress")
    add("--device")
    add("--dtype")
    return parser.parse_args(words)


def _likelihoods(guide: Guide, gaussian: FullGaussian, held_out: Tensor, test: Tensor) -> str:
    sets = guide.view.of(held_out), guide.view.of(jittered(test, 0))
    with torch.no_grad():
        ours = [float(guide.circuit.log_prob(rows).mean()) / rows.shape[1] for rows in sets]
    found = {"the circuit": ours, "one full-covariance Gaussian": gaussian.compute_log_probs(*sets)}
    rows = ([name, *(f"{x:.3f}" for x in scores)] for name, scores in found.items())
    return format_table(["Nats a dimension", "Held-out samples", "Test images"], rows)


def _scores(
    runner: Runner, outcomes: dict[str, Outcome], cases: Cases, others: Tensor
) -> dict[str, report.Scores]:
    features = metrics.RealismFeatures(runner.diffusion.device)
    real = features(others)
    return {
        name: report.Scores(
            runner.lpips(images, cases.images).view(len(NAMED), -1),
            float(metrics.psnr(images, cases.images).mean()),
            *metrics.kid(features(images).unflatten(0, (len(NAMED), -1)).transpose(0, 1), real),
            calls,
        )
        for name, (images, calls) in outcomes.items()
    }


def main(words: list[str] | None = None) -> None:
    args = _arguments(words)
    painter = tiramisu.load(args.model, guide=args.guide, device=args.device, dtype=args.dtype)
    diffusion, guide = painter.diffusion, painter.guide
    if guide is None or diffusion.autoencoder is not None or diffusion.channels != 3:
        raise ValueError("the benchmark needs a model of RGB pixels, and its --guide")
    test = load_images(args.data, "test", diffusion.size, max(_TEST_IMAGES, 2 * args.images))
    if not 3 <= args.images <= len(test) - 2:
        raise ValueError(f"--images must be from 3 to {len(test) - 2}: KID needs other test images")
    test = test.to(diffusion.device)
    cases = under_each_mask(test[: args.images].expand(len(NAMED), -1, -1, -1, -1), _IMAGES)
    runner = Runner(diffusion, args.steps, args.output, metrics.Lpips(diffusion.device))

    distilling = Distilling(args.samples, view=max(guide.view.shape[1:]), latents=1)
    corpus = gather(diffusion, args.output / "samples", None, distilling, True)
    # The corpus holds block averages; the view expects the model's own size.
    train, held_out = (torch.nn.functional.interpolate(x, diffusion.shape[1:]) for x in corpus[:2])
    gaussian = FullGaussian(guide.view.of(train))
    methods = {method.name: method for method in (*BASELINES, *with_circuits(guide, gaussian))}
    if unknown := set(args.only or ()) - set(methods):
        raise ValueError(f"there is no method {unknown.pop()!r}; choose from {list(methods)}")
    methods = {k: v for k, v in methods.items() if k in (*(args.only or methods), OURS, UNGUIDED)}
    if args.tune:
        images = load_images(args.data, "train", diffusion.size, _TUNING_IMAGES)
        groups = images[torch.arange(_TUNING_IMAGES) % len(images)].unflatten(0, (len(NAMED), -1))
        tuning = under_each_mask(groups.to(diffusion.device))
        methods = {name: runner.tune(method, tuning) for name, method in methods.items()}

    outcomes = {name: runner.run(method, cases) for name, method in methods.items()}
    scores = _scores(runner, outcomes, cases, test[args.images :])
    settings = ([name, str(method.settings)] for name, method in methods.items())
    tables = [
        report.by_mask(scores),
        _likelihoods(guide, gaussian, held_out, test),
        format_table(["Method", "Settings"], settings),
    ]
    seconds = {}
    if not args.no_timing:
        seconds = {k: timing.seconds_an_image(runner, v, cases, guide) for k, v in methods.items()}
        tables.insert(1, timing.overhead(runner, methods[OURS], methods[UNGUIDED], cases, guide))
    text = "\n".join([report.summary(scores, OURS, seconds), *tables])
    write_atomically(args.output / "results.md", text.encode())
    save_image(
        report.sheet(cases, {k: v.images for k, v in outcomes.items()}), args.output / "sheet.png"
    )
    print(text)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
