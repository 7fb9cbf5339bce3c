"""The look-ahead's tables and steps against the peers', and compiling, without a language model."""

import gc
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eval.speed import ctrlg_peer
from eval.speed.figures import Figure
from eval.speed.steering import (
    Peer,
    ScorerFactory,
    convert_automaton,
    create_logits,
    open_scorer,
    sample_texts,
)
from eval.speed.workload import (
    KEYWORD_SETS,
    TOKEN_COUNT,
    ModelSpec,
    load_bundled_guide,
    replicate_states,
    require_keywords,
)
from eval.timing import measure_median_time, read_clock, time_call
from gelato import Words
from gelato.compiler.compiler import Compiler
from gelato.compiler.token_automaton import TokenAutomaton
from pc_core import HMM

# Scores are compared on this many steps. On a CPU a peer runs no more: each takes it seconds.
_COMPARED_STEPS = 4
# In nats. On a GPU both sides round the factors of their largest products.
_TOLERANCES = {"cpu": 2e-3, "cuda": 5e-2}


class _Timing(NamedTuple):
    """In milliseconds. The tables count toward the first step, in which PyJuice computes them."""

    first_step: float
    later_step: float

    @property
    def total(self) -> float:
        return self.first_step + (TOKEN_COUNT - 1) * self.later_step


class _PeerResult(NamedTuple):
    timing: _Timing | None
    note: str


def measure_lookahead(
    spec: ModelSpec,
    device: torch.device,
    state_count: int,
    row_counts: Sequence[int],
    peers: Mapping[str, type[Peer]],
    repeats: int,
) -> Iterator[Figure]:
    """Yield our times against each of `peers`, as means over the keyword sets.

    Each side is timed on the automaton that it builds, and on texts that this accepts. Scores are
    compared on the peer's automaton. Peers run last, since one may leave the device unusable.
    """
    tokenizer, vocabulary = spec.load_vocabulary()
    sparse = replicate_states(load_bundled_guide(device), state_count)
    dense = HMM(sparse.initial, sparse.transition.to_dense(), sparse.emission.T.to_dense().T)
    guides = {"sparse": sparse, "dense": dense}
    logits = {rows: create_logits(sparse, tokenizer.eos_token_id, rows) for rows in row_counts}
    compiler = Compiler(vocabulary, state_count)
    automata = [compiler.select_automaton(require_keywords(w), TOKEN_COUNT) for w in KEYWORD_SETS]
    timings = {
        (rows, storage): _time_engine(hmm, automata, logits[rows], repeats)
        for rows in row_counts
        for storage, hmm in guides.items()
    }
    for name in peers or ["Peer"]:
        results = dict.fromkeys(row_counts, _PeerResult(None, ""))
        if peers:
            results = run_peer(peers[name], tokenizer, list(guides.values()), logits, repeats)
        for (rows, storage), timing in timings.items():
            label = f"{state_count:,} states, {rows} rows, {storage}"
            yield from _create_figures(label, timing, results[rows], name)


def run_peer(
    peer_type: type[Peer],
    tokenizer: Any,
    guides: Sequence[HMM],
    logits: Mapping[int, Tensor],
    repeats: int,
) -> dict[int, _PeerResult]:
    """Return the result for each row count of `logits`. If the peer fails, print its error.

    Args:
        guides: one HMM in each of its representations.
    """
    results = {}
    try:
        peer = peer_type(guides[0], tokenizer)
        for row_count, row_logits in logits.items():
            results[row_count] = _time_peer(peer, guides, row_logits, repeats)
    except Exception as error:
        traceback.print_exc()
        return dict.fromkeys(logits, _PeerResult(None, f"failed: {type(error).__name__}")) | results
    return results


def measure_compiling(spec: ModelSpec, runs_ctrlg: bool) -> Iterator[Figure]:
    tokenizer, vocabulary = spec.load_vocabulary()
    compiler = Compiler(vocabulary, load_bundled_guide(torch.device("cpu")).states)
    words = KEYWORD_SETS[1]

    def compile_anew() -> None:
        compiler.clear_cache()
        compiler.select_automaton(require_keywords(words) & Words(10, 15), TOKEN_COUNT)

    milliseconds = 1e3 * measure_median_time(compile_anew)
    peer_value = None
    if runs_ctrlg:
        ctrlg_peer.build_automaton(tokenizer, words[:2])
        peer_value = (
            1e3 * time_call(lambda: ctrlg_peer.build_automaton(tokenizer, words, (10, 15)))[0]
        )
    yield Figure("compiling 4 keywords and Words(10, 15)", milliseconds, peer_value, "ms")


def _time_scorer(
    factory: ScorerFactory, texts: Tensor, logits: Tensor, step_count: int, repeats: int
) -> _Timing:
    """Return medians over `repeats` runs, after a run that compiles the kernels for each shape."""
    first_steps = []
    later_steps = []
    for _ in range(1 + repeats):
        gc.collect()
        start = read_clock()
        with factory(texts, logits) as score_position:
            score_position(0)
            after_first_step = read_clock()
            for position in range(1, step_count):
                score_position(position)
            later_steps.append((read_clock() - after_first_step) / (step_count - 1))
        first_steps.append(after_first_step - start)
        del score_position  # frees its tables outside the timed region
    return _Timing(1e3 * median(first_steps[1:]), 1e3 * median(later_steps[1:]))


def _average_timings(timings: Sequence[_Timing]) -> _Timing:
    return _Timing(*map(mean, zip(*timings, strict=True)))


def _time_engine(
    hmm: HMM, automata: Sequence[TokenAutomaton], logits: Tensor, repeats: int
) -> _Timing:
    timings = []
    for automaton in automata:
        texts = sample_texts(hmm, automaton, logits)
        factory = partial(open_scorer, hmm, automaton)
        timings.append(_time_scorer(factory, texts, logits, TOKEN_COUNT, repeats))
    return _average_timings(timings)


def _time_peer(peer: Peer, guides: Sequence[HMM], logits: Tensor, repeats: int) -> _PeerResult:
    """Time each of the peer's settings, and return the fastest."""
    step_count = _COMPARED_STEPS if logits.is_cpu else TOKEN_COUNT
    timings: dict[str, list[_Timing]] = {}
    differences: dict[str, list[Tensor]] = {}
    for words in KEYWORD_SETS:
        peer_automaton, factories = peer.compile_keywords(words)
        automaton = convert_automaton(peer_automaton)
        texts = sample_texts(guides[0], automaton, logits)
        actual = [
            _collect_scores(partial(open_scorer, g, automaton), texts, logits) for g in guides
        ]
        for setting, factory in factories.items():
            timing = _time_scorer(
                factory, texts, logits, step_count, 1 if logits.is_cpu else repeats
            )
            timings.setdefault(setting, []).append(timing)
            expected = _collect_scores(factory, texts, logits)
            differences.setdefault(setting, []).extend((x - expected).abs().max() for x in actual)
    setting = min(timings, key=lambda name: _average_timings(timings[name]).total)
    difference = float(torch.stack(differences[setting]).max())
    verdict = "agree within" if difference <= _TOLERANCES[logits.device.type] else "DISAGREE by"
    note = f"{setting}; scores {verdict} {difference:.1g} nats"
    return _PeerResult(_average_timings(timings[setting]), note)


def _collect_scores(factory: ScorerFactory, texts: Tensor, logits: Tensor) -> Tensor:
    with factory(texts, logits) as score_position:
        return torch.stack([score_position(position) for position in range(_COMPARED_STEPS)])


def _create_figures(label: str, timing: _Timing, peer: _PeerResult, name: str) -> Iterator[Figure]:
    quantities = {
        "total": f"tables and {TOKEN_COUNT} steps",
        "first_step": "tables and the first step",
        "later_step": "a later step",
    }
    for field, quantity in quantities.items():
        peer_value = None if peer.timing is None else getattr(peer.timing, field)
        note = peer.note if field == "total" else ""
        yield Figure(f"{quantity}, {label}", getattr(timing, field), peer_value, "ms", note, name)
