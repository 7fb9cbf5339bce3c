"""The time for one set, against plain beam search with the same model."""

from functools import partial
from statistics import mean

from eval.commongen.sets import ConceptSet
from eval.commongen.systems import System, create_constraint
from eval.speed.interfaces import Request, generate_plain
from eval.speed.workload import BEAM_COUNT
from eval.tables import format_table
from eval.timing import time_call

_SET_COUNT = 12
_HEADER = ["Seconds a set", "Ours", f"Plain, {BEAM_COUNT} beams", "Ratio", "Worst set"]


def measure_times(systems: dict[str, System], sets: list[ConceptSet]) -> str:
    """Ours is one whole call of `lm.generate`: compiling, tables, search and reranking."""
    sample = sets[:: max(1, len(sets) // _SET_COUNT)][:_SET_COUNT]
    rows = []
    for name, system in systems.items():
        _time_set(system, sample[0])  # to warm up
        pairs = [_time_set(system, entry) for entry in sample]
        steered, plain = map(mean, zip(*pairs, strict=True))
        worst_ratio = max(ours / baseline for ours, baseline in pairs)
        ratios = f"{steered / plain:.2f}x", f"{worst_ratio:.2f}x"
        rows.append([name, f"{steered:.2f}", f"{plain:.2f}", *ratios])
    return format_table(_HEADER, rows)


def _time_set(system: System, entry: ConceptSet) -> tuple[float, float]:
    """Return the steered and the plain seconds."""
    lm = system.lm
    constraint = create_constraint(entry.concepts)
    request = Request(constraint, prompt=lm.full_prompt(constraint) or lm.tokenizer.eos_token)
    lm.compiler.clear_cache()
    steered, _ = time_call(partial(lm.generate, constraint, num_beams=system.beam_count))
    plain, _ = time_call(partial(generate_plain, lm, request))
    return steered, plain
