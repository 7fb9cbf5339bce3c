"""What the guide and the beams contribute."""

from dataclasses import replace
from pathlib import Path

from eval.commongen.report import Curves, format_scores, save_plot
from eval.commongen.scoring import Scores, compute_scores
from eval.commongen.sets import ConceptSet
from eval.commongen.systems import System

_CURVE_BEAM_COUNTS = (2, 8)
CURVE_STATE_COUNTS = (16, 256)


def compare_baselines(
    systems: dict[str, System], sets: list[ConceptSet], output_directory: Path
) -> str:
    rows = {}
    for setting, system in systems.items():
        variants = {
            "no constraint": replace(system, guide="none", constrained=False),
            "one state": replace(system, guide="none"),
            "guide": system,
        }
        for name, variant in variants.items():
            rows[f"{setting}, {name}"] = compute_scores(
                sets, variant.predict_outputs(sets, output_directory)
            )
    return format_scores(f"{len(sets)} sets", rows)


def plot_curves(
    systems: dict[str, System],
    guides_by_size: dict[int, str],
    sets: list[ConceptSet],
    output_directory: Path,
) -> str:
    """`guides_by_size` are compared at a small beam count, where the look-ahead matters most."""
    beam_count = _CURVE_BEAM_COUNTS[-1]
    by_beams: Curves = {}
    by_states: Curves = {}

    def score_system(system: System) -> Scores:
        return compute_scores(sets, system.predict_outputs(sets, output_directory), spice=False)

    for setting, system in systems.items():
        beam_counts = sorted({*_CURVE_BEAM_COUNTS, system.beam_count})
        by_beams[setting] = {n: score_system(replace(system, beam_count=n)) for n in beam_counts}
        guides = {1: "none", **guides_by_size, system.lm.guide.states: system.guide}
        by_states[setting] = {
            n: score_system(replace(system, guide=guides[n], beam_count=beam_count))
            for n in sorted(guides)
        }
    panels = {"beams": by_beams, f"HMM states, at {beam_count} beams": by_states}
    save_plot(panels, output_directory / "curves.png")
    rows = {
        f"{setting}, {x} {label}": scores
        for label, curves in panels.items()
        for setting, points in curves.items()
        for x, scores in points.items()
    }
    return format_scores(f"{len(sets)} sets", rows)
