import functools
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gelato import Contains, EndsWith, Regex, Sentences, TooLarge, Words
from gelato.compiler.compiler import Compiler
from gelato.compiler.planner import Mode
from gelato.guidance import factors, tables
from pc_core import HMM
from tests.gelato.oracle import draw_case
from tests.gelato.support import compile_automaton, create_batch
from tests.gelato.toys import make_vocabulary
from tests.hmms import parameters, random_hmm

TOKENS = [" cat", " c", "at", " dog", ".", " "]
END = len(TOKENS)


def predict_success(automaton, hmm, budget, prefix=()):
    """Return p(constraint | prefix, v) for every v."""
    return create_batch(automaton, hmm, budget, prefix).predict_success()[0].exp().numpy()


def compile_naturally(constraint, vocabulary):
    return compile_automaton(constraint, vocabulary, Mode.NATURAL)


def enumerate_success(hmm, check, budget, has_end):
    """Return a function from a text's tokens to p(constraint | tokens), by summing over texts."""
    initial, transition, emission = parameters(hmm)

    @functools.cache
    def holds(tokens):
        return check("".join(TOKENS[token] for token in tokens))

    def can_continue(tokens):
        more = (itertools.product(range(END), repeat=n) for n in (1, 2, 3))
        return any(holds(tokens + rest) for rest in itertools.chain(*more))

    @functools.cache
    def compute_belief(tokens):
        if not tokens:
            return initial
        joint = compute_belief(tokens[:-1]) * emission[:, tokens[-1]]
        return joint / joint.sum() @ transition

    @functools.cache
    def compute_success(tokens):
        if tokens[-1] == END:
            return float(holds(tokens[:-1]))
        if len(tokens) == budget or (has_end and holds(tokens) and not can_continue(tokens)):
            return float(holds(tokens))
        return sum(
            p * compute_success((*tokens, v))
            for v, p in enumerate(compute_belief(tokens) @ emission)
        )

    return compute_success


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.integers(1, 3), st.booleans(), st.booleans())
def test_lookahead_equals_enumeration(seed, states, sparse, has_end):
    rng = random.Random(seed)
    case = draw_case(rng, ["cat", "dog", "c", "cat dog"], [".", "at"], 2)
    budget = rng.randint(2, 5)
    vocabulary = make_vocabulary(TOKENS, has_end)
    hmm = random_hmm(seed, states, len(vocabulary), sparse)
    automaton = compile_automaton(
        case.constraint, vocabulary, exact_length=None if has_end else budget
    )
    assume(not (has_end and automaton.has_counters))  # counters are looked ahead on approximately
    compute_success = enumerate_success(hmm, lambda text: case.check(text, ""), budget, has_end)
    for _ in range(3):
        batch = create_batch(automaton, hmm, budget)
        prefix = []
        while len(prefix) < budget:
            expected = [compute_success((*prefix, v)) for v in range(len(vocabulary))]
            np.testing.assert_allclose(batch.predict_success()[0].exp(), expected, rtol=1e-9)
            options = [v for v in range(END) if expected[v] > 0]
            if not options:
                break
            prefix.append(rng.choice(options))
            batch.advance(torch.tensor(prefix[-1:]))


def test_contains_ab_in_exactly_three_tokens():
    vocabulary = make_vocabulary(["a", "b"], end=False)
    automaton = Compiler(vocabulary).select_automaton(Regex(".*ab.*"), 3)
    actual = predict_success(automaton, HMM([1.0], [[1.0]], [[0.5, 0.5]]), 3)
    assert actual == pytest.approx([0.75, 0.25])


def test_a_finished_sentence_ends_as_often_as_the_model_moves_on():
    vocabulary = make_vocabulary([" x", ".", "5"])
    hmm = HMM([1.0], [[1.0]], [[0.6, 0.2, 0.1, 0.1]])
    automaton = compile_naturally(Sentences(1), vocabulary)
    assert predict_success(automaton, hmm, 3, [0])[1] == pytest.approx(0.6 + 0.1 + 0.2)
    scores = create_batch(automaton, hmm, 3, [0, 1]).score(hmm.emission.log())
    assert scores.values.exp()[0].tolist() == pytest.approx([0, 0.2, 0, 0.7])


@pytest.mark.parametrize("weight", [0, 0.3, 1])
def test_geometric_mean(weight):
    vocabulary = make_vocabulary(TOKENS)
    hmm = random_hmm(0, 3, len(vocabulary), sparse=True)
    case = draw_case(random.Random(0), ["cat", "dog"], ["."], 2, depth=0)
    compute_success = enumerate_success(hmm, lambda text: case.check(text, ""), 3, True)
    initial, _, emission = parameters(hmm)
    guide = initial @ emission * [compute_success((v,)) for v in range(len(vocabulary))]
    model = np.random.default_rng(0).dirichlet(np.ones(len(vocabulary)))
    batch = create_batch(compile_automaton(case.constraint, vocabulary), hmm, 3, weight=weight)
    actual = batch.score(torch.tensor(model).log()[None]).values[0].softmax(0)
    expected = guide**weight * model ** (1 - weight) * (guide > 0)
    np.testing.assert_allclose(actual, expected / expected.sum(), rtol=1e-9)


def test_scales_reach_far_below_float32():
    vocabulary = make_vocabulary([" a", " b"])
    hmm = HMM([1.0], [[1.0]], [[1e-6, 1 - 2e-6, 1e-6]])
    batch = create_batch(compile_naturally(Contains(" a" * 30), vocabulary), hmm, 30)
    expected = [29 * np.log(1e-6), -np.inf, -np.inf]
    assert batch.predict_success()[0].tolist() == pytest.approx(expected, rel=1e-5)


def test_a_token_that_the_guide_never_emits_keeps_a_finite_score():
    vocabulary = make_vocabulary([" a", " b"])
    hmm = HMM([1.0], [[1.0]], [[0.0, 1.0, 0.0]])
    batch = create_batch(compile_naturally(Contains("a") & EndsWith("a"), vocabulary), hmm, 5)
    assert batch.predict_success()[0].isfinite().tolist() == [True, True, False]


def test_many_states_are_summed_in_chunks(monkeypatch):
    vocabulary = make_vocabulary(TOKENS)
    hmm = random_hmm(0, 3, len(vocabulary), sparse=True)
    automaton = compile_naturally(Contains("cat") & Contains("dog") & Words(3, 5), vocabulary)
    expected = predict_success(automaton, hmm, 8)
    monkeypatch.setattr(tables, "_CPU_CHUNK_STATES", 3)
    np.testing.assert_allclose(predict_success(automaton, hmm, 8), expected, rtol=1e-12)


def test_horizons_past_the_tables_are_extrapolated(monkeypatch):
    """Two keywords of probability p a token are both met within r tokens at about (r p)^2."""
    vocabulary = make_vocabulary([" a", " b", " c"])
    hmm = HMM([1.0], [[1.0]], [[1e-5, 1e-5, 1 - 2e-5, 0]])
    automaton = compile_naturally(Contains("a") & Contains("b"), vocabulary)
    expected = predict_success(automaton, hmm, 400)[:3]
    assert expected == pytest.approx([399e-5, 399e-5, 399e-5**2], rel=0.02)
    monkeypatch.setattr(tables, "_MAX_FULL_DEPTH_CELLS", 0)
    assert np.log(predict_success(automaton, hmm, 400)[:3]) == pytest.approx(
        np.log(expected), abs=0.3
    )


def test_merged_states_barely_change_the_lookahead(monkeypatch):
    vocabulary = make_vocabulary([" cat", " dog", " x", ".", " Mr", "s"])
    hmm = HMM([1.0], [[1.0]], [[0.01, 0.01, 0.84, 0.1, 0.01, 0.02, 0.01]])
    constraint = Contains("cat") & Contains("dog") & Sentences(1)
    exact = compile_naturally(constraint, vocabulary)
    expected = predict_success(exact, hmm, 12, [2])
    monkeypatch.setattr(factors, "_MAX_EXACT_CELLS", 0)
    merged = compile_naturally(constraint, vocabulary)
    assert predict_success(merged, hmm, 12, [2]) == pytest.approx(expected, rel=0.25)
    sizes = [len(factors.get_factors(each, 1, False)[0].distances) for each in (merged, exact)]
    assert sizes[0] < sizes[1]


def test_tables_past_the_limit_are_refused_before_they_are_built(monkeypatch):
    automaton = compile_naturally(Contains("cat"), make_vocabulary(TOKENS))
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 100)
    with pytest.raises(TooLarge, match="look-ahead needs"):
        create_batch(automaton, random_hmm(0, 3, END + 1), 32)
