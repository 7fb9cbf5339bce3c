import collections
import doctest
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pc_core.hmm.model
from pc_core import HMM
from tests.hmms import as_array, joint, parameters, posterior, random_hmm

batches = st.lists(st.lists(st.integers(-1, 3), min_size=1, max_size=5), min_size=1, max_size=4)


@settings(max_examples=40)
@given(st.integers(0, 1000), st.integers(1, 3), st.booleans(), batches)
def test_queries_equal_enumeration(seed, states, sparse, batch):
    hmm = random_hmm(seed, states, 4, sparse)
    log_probs, filtered, smoothed = hmm.log_prob(batch), hmm.filter(batch), hmm.smooth(batch)
    best = hmm.viterbi(batch)
    for row, tokens in enumerate(batch):
        paths, length = joint(hmm, tokens), len(tokens)
        assert log_probs[row].exp().item() == pytest.approx(sum(paths.values()), rel=1e-10)
        np.testing.assert_allclose(smoothed[row, :length], posterior(hmm, tokens), atol=1e-12)
        for t in range(length):
            expected = posterior(hmm, tokens[: t + 1])[t]
            np.testing.assert_allclose(filtered[row, t], expected, atol=1e-12)
        assert not filtered[row, length:].any()
        assert not smoothed[row, length:].any()
        path = tuple(best.states[row, :length].tolist())
        assert paths[path] == pytest.approx(max(paths.values()), rel=1e-10)
        assert best.log_prob[row].exp().item() == pytest.approx(paths[path], rel=1e-10)
        assert (best.states[row, length:] == -1).all()


def test_every_way_to_give_a_batch_agrees():
    hmm = random_hmm(0, 3, 4)
    expected = hmm.log_prob([[0, -1, 2], [3], []])
    assert expected[2] == 0
    padded = np.array([[0, np.nan, 2], [3, 99, 99], [0, 0, 0]])
    assert torch.equal(hmm.log_prob(padded, lengths=[3, 1, 0]), expected)
    assert torch.allclose(hmm.log_prob([0, -1, 2]), expected[:1])


@pytest.mark.parametrize("sparse", [False, True])
def test_ten_thousand_tokens_match_float64(sparse):
    hmm = random_hmm(1, 8, 20, sparse)
    tokens = hmm.sample(1, 10_000, seed=0)
    initial, transition, emission = parameters(hmm)
    logs = np.log(initial)
    for token in tokens[0].tolist():
        logs = np.logaddexp.reduce(
            (logs + np.log(emission[:, token]))[:, None] + np.log(transition)
        )
    single = hmm.to(dtype=torch.float32)
    assert single.log_prob(tokens).item() == pytest.approx(np.logaddexp.reduce(logs), rel=1e-6)
    assert torch.allclose(single.smooth(tokens).double(), hmm.smooth(tokens), atol=1e-4)


def test_a_state_that_underflows_can_come_back():
    hmm = HMM([0.5, 0.5], np.eye(2).tolist(), [[0.99, 0.01], [0.01, 0.99]])
    tokens = [0] * 100 + [1] * 200
    expected = np.log(0.5) + 100 * np.log(0.01) + 200 * np.log(0.99)
    assert hmm.log_prob(tokens).item() == pytest.approx(expected, rel=1e-5)
    assert hmm.smooth(tokens)[0, :, 1].min() > 0.999
    assert hmm.filter(tokens)[0, [99, 299], 1].tolist() == pytest.approx([0, 1], abs=1e-6)


def test_impossible_evidence_is_minus_infinity_or_an_error():
    hmm = HMM([1.0, 0.0], [[0.0, 1.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]])
    assert hmm.log_prob([[0, 1, 1], [0, 0, 1]]).tolist() == [0, -np.inf]
    for query in hmm.filter, hmm.smooth, hmm.viterbi:
        with pytest.raises(ValueError, match="sequence 1 has probability 0"):
            query([[0, 1, 1], [0, 0, 1]])


@pytest.mark.parametrize("sparse", [False, True])
def test_samples_follow_the_model(sparse):
    hmm = random_hmm(2, 3, 3, sparse)
    before = torch.get_rng_state()
    samples = hmm.sample(40_000, 3, seed=0)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(samples, hmm.sample(40_000, 3, seed=0))
    counts = collections.Counter(map(tuple, samples.tolist()))
    for tokens in itertools.product(range(3), repeat=3):
        assert counts[tokens] / 40_000 == pytest.approx(sum(joint(hmm, tokens).values()), abs=0.006)


def test_pruning_keeps_the_largest_entries_and_leaves_no_zero():
    hmm = random_hmm(3, 5, 30)
    whole = hmm.prune(25, 150)
    np.testing.assert_allclose(as_array(whole.emission), hmm.emission, atol=1e-6)
    pruned = hmm.prune(8, 40)
    assert (len(pruned.transition.values), len(pruned.emission.values)) == (8, 40)
    assert as_array(pruned.emission).min() > 0
    data = hmm.sample(2000, 10, seed=0)
    scores = [model.log_prob(data).mean() for model in (hmm.prune(0, 0), pruned, hmm)]
    assert scores == sorted(scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [[1.0]], [0.5, 0.5]), "shapes"),
        (([0.5, 0.5], [[1.0]], [[1.0]]), "shapes"),
        (([1.0], [[1.0]], [[0.5, 0.6]]), "row 0 of emission sums to 1.1"),
        (([1.0], [[1.0]], [[-0.7, -0.7]]), "not logs"),
        (([float("nan")], [[1.0]], [[1.0]]), "NaN"),
    ],
)
def test_bad_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        HMM(*arguments)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([[4]], "token 4 is outside"), ([[-2]], "outside"), ([[0.5]], "whole"), ([[[0]]], "must be")],
)
def test_bad_tokens_are_named(tokens, message):
    with pytest.raises(ValueError, match=message):
        random_hmm(0, 2, 4).log_prob(tokens)


def test_docstring_example():
    assert doctest.testmod(pc_core.hmm.model) == (0, 2)


def test_import_is_light_and_leaves_torch_alone():
    program = (
        "import sys, torch\n"
        "state = lambda: (torch.get_num_threads(), torch.get_float32_matmul_precision(),"
        " torch.is_grad_enabled(), torch.initial_seed())\n"
        "before = state()\n"
        "import pc_core\n"
        "assert 'transformers' not in sys.modules\n"
        "import gelato.model\n"
        "assert state() == before"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
