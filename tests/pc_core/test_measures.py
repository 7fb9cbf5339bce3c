import math

import numpy as np
import pytest

import pc_core
from pc_core import Bernoulli, Gaussian, Indicator, Polynomial, Product, Sum, Table
from tests.algebra import MIXED, SIZES, distribution, exact, grid, network, structured, values
from tests.circuits import random_dag, random_decision_tree, random_rows

KINDS = pytest.mark.parametrize("categories", [SIZES, MIXED], ids=["discrete", "mixed"])


def close(expected):
    return pytest.approx(expected, rel=1e-7, abs=1e-10)


def log(values):
    return np.log(np.where(values > 0, values, 1))


@KINDS
@pytest.mark.parametrize("seed", range(3))
def test_entropies_of_deterministic_circuits(categories, seed):
    volumes = grid(categories)[1]
    for p in network(seed, categories, zeros=True), exact(random_decision_tree(seed, categories)):
        own = distribution(p, categories)
        assert pc_core.entropy(p) == close(-(own * log(own)) @ volumes)
        assert pc_core.renyi_entropy(p, 1) == pc_core.entropy(p)
        for alpha in 0.6, 2, 2.5:
            expected = math.log(own**alpha @ volumes) / (1 - alpha)
            assert pc_core.renyi_entropy(p, alpha) == pytest.approx(expected, abs=1e-5)


@KINDS
@pytest.mark.parametrize("seed", range(3))
def test_divergences_of_deterministic_circuits(categories, seed):
    p, q = network(seed, categories, zeros=True), network(7, categories)
    mine, theirs = distribution(p, categories), distribution(q, categories)
    volumes = grid(categories)[1]
    assert pc_core.cross_entropy(p, q) == close(-(mine * log(theirs)) @ volumes)
    assert pc_core.kl(p, q) == close((mine * log(mine / theirs)) @ volumes)
    assert pc_core.kl(p, p) == close(0)
    for alpha in 0.4, 1.2:
        expected = math.log(mine**alpha * theirs ** (1 - alpha) @ volumes) / (alpha - 1)
        assert pc_core.renyi_divergence(p, q, alpha) == close(expected)


@pytest.mark.parametrize("seed", range(3))
def test_itakura_saito(seed):
    p, q = network(seed, SIZES, zeros=True), network(7, SIZES, zeros=True)
    mine, theirs = distribution(p, SIZES), distribution(q, SIZES)
    ratios = mine[mine * theirs > 0] / theirs[mine * theirs > 0]
    assert pc_core.itakura_saito(p, q) == close((ratios - np.log(ratios) - 1).sum())


@KINDS
@pytest.mark.parametrize("seed", range(4))
def test_queries_that_need_no_determinism(categories, seed):
    p, q = structured(0, categories, seed), structured(1, categories, seed, zeros=True)
    mine, theirs = distribution(p, categories), distribution(q, categories)
    volumes = grid(categories)[1]
    pp, pq, qq = mine**2 @ volumes, mine * theirs @ volumes, theirs**2 @ volumes
    assert pc_core.cauchy_schwarz(p, q) == close(-math.log(pq / math.sqrt(pp * qq)))
    assert pc_core.squared_loss(p, q) == close((mine - theirs) ** 2 @ volumes)
    assert pc_core.renyi_entropy(p, 2) == close(-math.log(pp))
    assert pc_core.renyi_entropy(p, 3) == close(-math.log(mine**3 @ volumes) / 2)
    function = structured(2, categories, seed, signed=True)
    assert pc_core.expectation(p, function) == close(mine * values(function, categories) @ volumes)


@pytest.mark.parametrize("seed", range(4))
def test_a_factorised_circuit_compares_with_any_other(seed):
    p, tree = exact(random_dag(seed, SIZES)), exact(random_decision_tree(seed, SIZES))
    random = np.random.default_rng(seed)
    q = exact(Product([Table(v, random.uniform(0.1, 1, c)) for v, c in enumerate(SIZES)]))
    mine, flat, own = (distribution(circuit, SIZES) for circuit in (p, q, tree))
    assert pc_core.cross_entropy(p, q) == close(-mine @ log(flat))
    assert pc_core.kl(tree, q) == close(own @ log(own / flat))
    assert pc_core.kl(q, tree) == close(flat @ log(flat / own))
    latent = structured(seed, SIZES)
    expected = math.log((distribution(latent, SIZES) ** 2 / flat).sum())
    assert pc_core.renyi_divergence(latent, q, 2) == close(expected)


@pytest.mark.parametrize("seed", range(4))
def test_moments_and_the_mean_of_a_linear_function(seed):
    p = exact(random_dag(seed, MIXED))
    (a, x, b, y), masses = grid(MIXED)[0].T, distribution(p, MIXED) * grid(MIXED)[1]
    assert pc_core.moment(p, {1: 3, 2: 2, 3: 1}) == close(masses @ (x**3 * b**2 * y))
    assert pc_core.moment(p, {0: 1}) == close(masses @ a)
    linear = exact(
        Sum([Table(0, [0, 1]), Polynomial(1, [0, 1]), Polynomial(3, [1, 0, 1])], [2, -3, 1])
    )
    assert pc_core.expectation(p, linear) == close(masses @ (2 * a - 3 * x + 1 + y**2))


def test_gaussians_match_their_closed_forms():
    p, q = exact(Gaussian(0, 1e6, 2)), exact(Gaussian(0, 1e6 + 300, 1))
    assert pc_core.entropy(p) == close(math.log(2 * math.sqrt(2 * math.pi * math.e)))
    assert pc_core.kl(p, q) == close(math.log(1 / 2) + (4 + 300**2 - 1) / 2)
    assert pc_core.cauchy_schwarz(p, q) == close(300**2 / 10 + math.log(5 / 4) / 2)
    assert pc_core.renyi_divergence(p, q, 2) == math.inf


def test_units_of_no_weight_neither_drown_the_others_nor_diverge():
    p = exact(Sum([Gaussian(0, [0, 500], [1, 9])], [1, 0]))
    q = exact(Gaussian(0, 500, 1))
    assert pc_core.cauchy_schwarz(p, q) == close(500**2 / 4)
    assert pc_core.renyi_divergence(p, exact(Gaussian(0, 0, 1)), 2) == close(0)


def test_mass_outside_the_support_gives_infinity():
    q = exact(Product([Bernoulli(0, 0.0), Bernoulli(1, 0.5)]))
    for chance in 0.5, 1e-30:
        p = exact(Product([Bernoulli(0, chance), Bernoulli(1, 0.5)]))
        assert pc_core.kl(p, q) == pc_core.cross_entropy(p, q) == math.inf
        assert pc_core.renyi_divergence(p, q, 1.5) == math.inf
        assert math.isfinite(pc_core.kl(q, p) + pc_core.renyi_divergence(p, q, 0.5))
    assert pc_core.kl(exact(Table(0, [1, 1, 1e-20])), exact(Table(0, [1, 1]))) == math.inf
    one, other = exact(Indicator(0, 0)), exact(Indicator(0, 1))
    assert pc_core.kl(one, other) == pc_core.cauchy_schwarz(one, other) == math.inf


def test_mutual_information_by_listing_and_by_determinism():
    p = exact(random_dag(1, SIZES))
    joint = distribution(p, SIZES).reshape(SIZES).sum((2, 3)).reshape(6, 3)
    expected = (joint * np.log(joint / np.outer(joint.sum(1), joint.sum(0)))).sum()
    assert pc_core.mutual_information(p, [0, 1], [4]) == close(expected)
    # Along a chain that copies with errors, two halves share what their two ends do.
    node = None
    for v in reversed(range(40)):
        weights = [[0.9, 0.1], [0.1, 0.9]] if v else [0.5, 0.5]
        node = Sum([Product([Indicator(v, [0, 1]), *([node] if node else [])])], weights)
    expected = math.log(2) + 0.9 * math.log(0.9) + 0.1 * math.log(0.1)
    assert pc_core.mutual_information(exact(node), range(20), range(20, 40)) == close(expected)


def test_large_circuits_match_closed_forms():
    chances = np.random.default_rng(0).uniform(0.1, 0.9, (2, 1200))
    p, q = (
        exact(Product([Table(v, [3 - 3 * c, 3 * c]) for v, c in enumerate(own)])) for own in chances
    )
    mine, theirs = np.stack([chances, 1 - chances], 1)
    assert pc_core.entropy(p) == close(-(mine * np.log(mine)).sum())
    assert pc_core.kl(p, q) == close((mine * np.log(mine / theirs)).sum())


def test_kl_of_learnt_trees_and_cutset_networks():
    rows, other = (random_rows(seed, SIZES, 300) for seed in (0, 1))
    for p in pc_core.chow_liu(rows), pc_core.cutset_network(rows, depth=2, min_rows=20):
        q = pc_core.Circuit(p.root)
        q.fit(other, epochs=1, batch_size=None)
        mine, theirs = distribution(p, SIZES), distribution(q, SIZES)
        assert pc_core.kl(p, q) == close(mine @ np.log(mine / theirs))


def latent():
    return structured(0, SIZES)


def tree(seed=0):
    return exact(random_decision_tree(seed, SIZES))


REFUSALS = {
    "entropy needs a circuit that is deterministic": lambda: pc_core.entropy(latent()),
    "KL divergence needs a circuit that is deterministic": lambda: pc_core.kl(latent(), tree()),
    "KL divergence needs compatible": lambda: pc_core.kl(network(0, SIZES), tree(1)),
    "cross entropy needs a circuit that is det": lambda: pc_core.cross_entropy(tree(), latent()),
    "this order needs a circuit that is det": lambda: pc_core.renyi_entropy(latent(), 0.5),
    "needs a circuit that is structured": lambda: pc_core.cauchy_schwarz(tree(), tree()),
    "loss needs compatible": lambda: pc_core.squared_loss(latent(), structured(0, SIZES, 3)),
    "same variables; one lacks 1": lambda: pc_core.kl(tree(), exact(Bernoulli(0, 0.5))),
    "needs discrete variables": lambda: pc_core.itakura_saito(*[network(0, MIXED)] * 2),
    "alpha must be above 0": lambda: pc_core.renyi_divergence(tree(), tree(), -1),
    "total is not positive": lambda: pc_core.entropy(exact(Table(0, [0, 0]))),
    "share no variable": lambda: pc_core.mutual_information(latent(), [0, 1], [1]),
    "that is deterministic, or discrete": lambda: pc_core.mutual_information(
        structured(0, MIXED), [1], [3]
    ),
    "orders must map": lambda: pc_core.moment(latent(), {0: 0.5}),
    "no variable 7": lambda: pc_core.expectation(latent(), exact(Table(7, [0, 1]))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
