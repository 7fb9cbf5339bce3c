import itertools

import numpy as np
import pytest
import torch

from pc_core import HMM
from pc_core.clustering import cluster
from pc_core.hmm.em import StepwiseEM
from pc_core.random import make_generator
from pc_core.sequences import Sequences
from pc_core.stepwise import RunningCounts
from tests.hmms import joint, parameters, random_hmm


def add_expected_counts(counts, hmm, tokens, positions):
    paths = joint(hmm, tokens)
    for path, probability in paths.items():
        weight = probability / sum(paths.values())
        for t in positions:
            if t == 0:
                counts[0][path[0]] += weight
            else:
                counts[1][path[t - 1], path[t]] += weight
            if tokens[t] >= 0:
                counts[2][path[t], tokens[t]] += weight


def assert_normalised_counts(found, counts):
    for part, expected in zip(found, counts, strict=True):
        np.testing.assert_allclose(part, expected / expected.sum(-1, keepdims=True), atol=1e-10)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_full_batch_step_equals_enumerated_baum_welch(sparse):
    hmm = random_hmm(0, 3, 4, sparse)
    data = [[0, 1, -1, 3], [2], [3, 3, 1], [-1, 0]]
    counts = [np.zeros_like(part) for part in parameters(hmm)]
    for tokens in data:
        add_expected_counts(counts, hmm, tokens, range(len(tokens)))
    hmm.fit(data, epochs=1, smoothing=0, progress=False)
    assert_normalised_counts(parameters(hmm), counts)


def test_alternatives_count_as_the_last_token_of_their_prefix():
    hmm = random_hmm(1, 2, 3)
    data, alternatives = (
        [[0, 1, 2], [2, 2]],
        [[[1, 1], [0, -1], [2, 0]], [[0, 2], [1, 1], [-1, -1]]],
    )
    counts = [np.zeros_like(part) for part in parameters(hmm)]
    for tokens, others in zip(data, alternatives, strict=True):
        add_expected_counts(counts, hmm, tokens, range(len(tokens)))
        for t, draws in enumerate(others):
            for other in (token for token in draws if token >= 0):
                add_expected_counts(counts, hmm, [*tokens[:t], other], [t])
    sums = {
        "initial": hmm.initial.clone(),
        "transition": hmm.transition.clone(),
        "emission": hmm.emission.T.clone(),
        "emitted": torch.ones(2).double(),
    }
    em = StepwiseEM(RunningCounts(sums, 1, 5, 5), torch.ones(3).double() / 3, 0, torch.float64)
    em.step(Sequences.of(data, None, 3, hmm.device), torch.tensor(alternatives))
    assert_normalised_counts(em.dense_parameters(), counts)


def test_full_batch_em_never_lowers_the_likelihood():
    data = random_hmm(2, 4, 6).sample(50, 12, seed=0)
    history = random_hmm(3, 3, 6).fit(data, epochs=30, smoothing=0, progress=False)
    assert all(b >= a - 1e-12 for a, b in itertools.pairwise(history))
    assert history[-1] > history[0]


def test_stepwise_em_recovers_a_model_and_stops_early():
    truth = HMM([1.0, 0.0], [[0.1, 0.9], [0.8, 0.2]], [[0.7, 0.3, 0, 0], [0, 0, 0.4, 0.6]])
    train, valid = truth.sample(1000, 20, seed=0), truth.sample(300, 20, seed=1)
    hmm = HMM.random(2, 4, seed=0)
    history = hmm.fit(train, valid, epochs=50, batch_size=50, progress=False)
    assert len(history) < 50
    assert hmm.log_prob(valid).mean().item() / 20 == pytest.approx(max(history), abs=1e-5)
    assert max(history) > truth.log_prob(valid).mean() / 20 - 0.01


def test_low_precision_products_cost_under_a_hundredth_of_a_nat():
    truth = random_hmm(4, 30, 200, sparse=True)
    train, valid = truth.sample(512, 16, seed=0), truth.sample(256, 16, seed=1)
    fast, exact = (
        HMM.random(256, 200, seed=0).fit(train, valid, epochs=2, exact=exact, progress=False)
        for exact in (False, True)
    )
    assert fast == pytest.approx(exact, abs=0.01)


def test_unseen_tokens_stay_possible():
    hmm = HMM.random(3, 5, seed=0)
    hmm.fit([[0, 1, 0, 1]], epochs=50, progress=False)
    assert hmm.log_prob([[4, 4]]).isfinite().all()


def test_clustering_separates_groups_despite_a_huge_noisy_column():
    generator = make_generator(0, torch.device("cpu"))
    groups = torch.arange(600) % 2
    features = torch.randn(600, 16, generator=generator) + 8 * groups[:, None]
    features[:, 0] = 1000 * torch.randn(600, generator=generator)
    labels = cluster(features, 2, generator)
    assert (labels == groups).float().mean().item() in (0, 1)
