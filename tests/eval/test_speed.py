import numpy as np
import pytest
import torch

from eval.speed import circuits, comparison, engine, interfaces, stand_in, steering
from eval.speed.batch import measure_batch
from eval.speed.ctrlg_peer import tabulate_graph
from eval.speed.figures import PLAIN, Figure, format_figure
from eval.speed.lookahead import run_peer
from eval.speed.workload import TOKEN_COUNT, replicate_states, require_keywords
from pc_core import HMM, Circuit
from tests.hmms import random_hmm

CPU = torch.device("cpu")
IS_KEYWORD = np.array([False, True, False])
GRAPH = {
    "edges": [
        ("found", "found", np.ones(3, bool)),
        ("missing", "found", IS_KEYWORD),
        ("missing", "missing", ~IS_KEYWORD),
    ],
    "initial_state": "missing",
    "accept_states": {"found"},
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return stand_in.save_model(tmp_path_factory.mktemp("model"), n_embd=8, n_layer=1, n_head=1)


@pytest.fixture(scope="module")
def lm(spec):
    return spec.load_model(CPU)


def test_replicating_states_keeps_the_distribution():
    hmm = random_hmm(0, 3, 5, sparse=True)
    larger = replicate_states(hmm, 9)
    tokens = hmm.sample(20, 6, seed=0)
    assert larger.states == 9
    assert larger.log_prob(tokens).tolist() == pytest.approx(hmm.log_prob(tokens).tolist())


def test_the_lookahead_on_a_converted_graph_is_exact():
    hmm = random_hmm(0, 3, 3)
    automaton = steering.convert_automaton(tabulate_graph(GRAPH))
    batch = steering.create_batch(hmm, [automaton])
    prefix = [0] * (TOKEN_COUNT - 2)
    for token in prefix:
        batch.advance(torch.tensor([token]))
    texts = torch.tensor([[*prefix, first, last] for first in range(3) for last in range(3)])
    joint = hmm.log_prob(texts).view(3, 3).softmax(1)
    expected = (joint * (texts == 1).any(1).view(3, 3)).sum(1)
    assert batch.predict_success()[0].exp().tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("peer_seed", "verdict"), [(0, "agree within"), (1, "DISAGREE by")])
def test_a_peer_is_checked_and_its_failure_keeps_earlier_results(peer_seed, verdict, capsys):
    class FakePeer:
        def __init__(self, hmm, tokenizer):
            pass

        def compile_keywords(self, words):
            return tabulate_graph(GRAPH), {"fake": self.open_scorer}

        def open_scorer(self, texts, logits):
            if len(texts) > 2:
                raise MemoryError("too many rows")
            automaton = steering.convert_automaton(tabulate_graph(GRAPH))
            return steering.open_scorer(create_hmm(peer_seed), automaton, texts, logits)

    def create_hmm(seed):
        keyword_probability = 0.01 + 0.1 * seed
        emission = [0.5, keyword_probability, 0.5 - keyword_probability]
        return HMM([1.0], [[1.0]], [emission])

    logits = {rows: torch.zeros(rows, 3) for rows in (2, 3)}
    results = run_peer(FakePeer, None, [create_hmm(0)], logits, repeats=1)
    assert verdict in results[2].note
    assert results[3] == (None, "failed: MemoryError")
    assert "too many rows" in capsys.readouterr().err


@pytest.mark.parametrize("beam_count", [1, 2])
def test_plain_generation_runs_every_step_even_if_the_model_would_end(lm, beam_count):
    def prefer_end_token(module, inputs, logits):
        logits[..., lm.tokenizer.eos_token_id] = 100

    request = interfaces.Request(require_keywords(["kid"]), 8, beam_count)
    with lm.model.lm_head.register_forward_hook(prefer_end_token):
        step_count, _ = comparison.count_steps(
            lm, lambda: interfaces.generate_plain(lm, request, 5)
        )
    assert step_count == 5


def test_every_timed_steered_run_compiles_its_constraint(lm, monkeypatch):
    built = []
    build_variant = lm.compiler._build_variant
    monkeypatch.setattr(
        lm.compiler, "_build_variant", lambda *key: built.append(key) or build_variant(*key)
    )
    constraint = require_keywords(["kid"])
    request = interfaces.Request([constraint] * 2, 4, 1, ["The", "A kid"])
    figures = [
        *comparison.compare_step_times(lm, "batch", [request], repeats=2),
        *engine.measure_latency(lm, "latency", constraint, 4, repeats=2),
    ]
    assert len(figures) == 4
    assert built.count(built[0]) == 2 * len(figures)


def test_the_batch_benchmark_reports_a_step_and_the_set_up(spec):
    step, setup = measure_batch(spec, CPU, 2048, row_count=2, repeats=1)
    assert step.name.startswith("a step, 2 rows")
    assert setup.name.startswith("tables")


@pytest.mark.parametrize(("baseline", "ratio"), [(PLAIN, "0.25x"), ("Ctrl-G", "4x")])
def test_a_time_is_an_overhead_against_plain_and_a_speed_up_against_a_peer(baseline, ratio):
    assert f"| {ratio} |" in format_figure(Figure("step", 1, 4, "ms"), baseline)


def test_the_hand_built_benchmark_is_a_normalised_circuit():
    circuit = Circuit(circuits.hand_built(6, 4))
    everything = torch.cartesian_prod(*[torch.arange(2)] * 6)
    assert circuit.is_structured_decomposable
    assert circuit.evaluate(everything).log_abs.exp().sum().item() == pytest.approx(1, abs=1e-5)
