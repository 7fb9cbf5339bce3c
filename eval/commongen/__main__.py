"""python -m eval.commongen: docs/commongen.md explains the stages and the figures."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from eval.commongen import comparisons, models
from eval.commongen.report import format_scores
from eval.commongen.scoring import Scores, compute_scores
from eval.commongen.sets import (
    TUNING_SET_COUNT,
    ConceptSet,
    load_sets,
    read_predictions,
    write_predictions,
)
from eval.commongen.systems import System
from eval.commongen.timing import measure_times
from eval.speed.workload import MODEL
from pc_core.checks import validate_integer
from pc_core.devices import choose_device, fast_dtype

_STAGES = "adapt", "distil", "decode", "rerank", "score", "baselines", "curves", "time"
_DEFAULT_BEAM_COUNT = 32


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m eval.commongen", description=__doc__)
    add = parser.add_argument
    add("stage", nargs="?", choices=_STAGES, default="score", help="its dependencies run first")
    add("--predictions", type=Path, metavar="FILE", help="score this file, and do nothing else")
    add("--data", type=Path, help="has train.jsonl, dev.jsonl, test.jsonl; by default the hub's")
    add("--split", choices=["dev", "test"], default="dev")
    add("--every", type=int, default=1, metavar="N", help="take only every N-th set")
    add("--setting", choices=models.ADAPTER_NAMES, help="by default both")
    add("--beams", type=int, default=_DEFAULT_BEAM_COUNT)
    add("--model", help="a base model to adapt; by default the bundled adapters are used")
    add(
        "--passes",
        type=int,
        nargs=2,
        metavar=("BROAD", "NARROW"),
        help="epochs of adapter training",
    )
    add("--rate", type=float, default=models.Recipe.rate, help="learning rate of adapter training")
    add("--guide", help="use this guide, and distil none")
    add("--tokens", type=int, default=models.GUIDE_TOKEN_COUNT, help="samples for the guide")
    add("--states", type=int, default=models.GUIDE_STATE_COUNT, help="of the guide")
    add("--output", type=Path, default=Path("commongen-results"), help="also holds the checkpoints")
    add("--device")
    add("--dtype", help="by default bfloat16 where the hardware has it")
    args = parser.parse_args(argv)
    validate_integer("--every", args.every, minimum=1)
    validate_integer("--beams", args.beams, minimum=2)
    if args.stage in ("adapt", "distil") and args.model is None:
        args.model = MODEL
    return args


def _train_adapters(args: argparse.Namespace) -> None:
    """The supervised setting needs both: the other adapter gives its guide and reranks."""
    train = load_sets("train", args.data)
    for setting in ["unsupervised"] if args.setting == "unsupervised" else models.ADAPTER_NAMES:
        recipe = replace(models.RECIPES[setting], rate=args.rate)
        if args.passes:
            recipe = replace(recipe, broad=args.passes[0], narrow=args.passes[1])
        models.train_adapter(args.model, setting, train, recipe, args.output, args.device)


def _get_model_name(args: argparse.Namespace, setting: str) -> str:
    name = models.ADAPTER_NAMES[setting]
    return name if args.model is None else str(args.output / name)


def _distill_guide(args: argparse.Namespace, guide_directory: Path, state_count: int) -> str:
    model = _get_model_name(args, "unsupervised")
    work_directory = args.output / "distilling"
    models.distill_guide(
        model, work_directory, guide_directory, state_count, args.tokens, args.device
    )
    return str(guide_directory)


def _score_subsets(name: str, sets: list[ConceptSet], outputs: list[str]) -> dict[str, Scores]:
    """Score all of dev, and the subset that no hyperparameter was tuned on."""
    subsets = {f"{name}, all {len(sets)}": slice(None)}
    if len(sets) > TUNING_SET_COUNT:
        subsets[f"{name}, last {len(sets) - TUNING_SET_COUNT}"] = slice(TUNING_SET_COUNT, None)
    return {
        title: compute_scores(sets[subset], outputs[subset]) for title, subset in subsets.items()
    }


def _predict_and_score(
    args: argparse.Namespace, systems: dict[str, System], sets: list[ConceptSet]
) -> str:
    rows: dict[str, Scores] = {}
    is_full_split = args.every == 1
    for setting, system in systems.items():
        outputs = system.predict_outputs(sets, args.output)
        suffix = "" if is_full_split else f"-every-{args.every}"
        path = args.output / f"commongen-{setting}.{args.split}{suffix}.jsonl"
        write_predictions(path, sets, outputs)
        print(f"wrote {path}", file=sys.stderr)
        if args.stage == "score" and is_full_split and args.split == "dev":
            rows |= _score_subsets(setting, sets, outputs)
        elif args.stage == "score":
            rows[setting] = compute_scores(sets, outputs)
    return format_scores(f"{len(sets)} sets", rows) if rows else ""


def _run_stage(args: argparse.Namespace) -> str:
    split = load_sets(args.split, args.data)
    sets = split[:: args.every]
    if args.predictions is not None:
        outputs = read_predictions(args.predictions, split)[:: args.every]
        return format_scores(f"{len(sets)} sets", {"predictions": compute_scores(sets, outputs)})
    if args.model is not None:
        _train_adapters(args)
        if args.stage != "adapt" and args.guide is None:
            _distill_guide(args, Path(_get_model_name(args, "unsupervised"), "guide"), args.states)
    dtype = args.dtype or str(fast_dtype(choose_device(args.device))).removeprefix("torch.")
    systems = {
        setting: System(_get_model_name(args, setting), args.guide, args.beams, args.device, dtype)
        for setting in ([args.setting] if args.setting else models.ADAPTER_NAMES)
    }
    match args.stage:
        case "decode":
            for system in systems.values():
                system.decode_candidates(sets, args.output)
        case "rerank" | "score":
            return _predict_and_score(args, systems, sets)
        case "baselines":
            return comparisons.compare_baselines(systems, sets, args.output)
        case "curves":
            sizes = comparisons.CURVE_STATE_COUNTS
            guides = {n: _distill_guide(args, args.output / f"guide-{n}", n) for n in sizes}
            return comparisons.plot_curves(systems, guides, sets, args.output)
        case "time":
            return measure_times(systems, sets)
    return ""


def main(argv: list[str] | None = None) -> None:
    print(_run_stage(_parse_arguments(argv)), end="")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
