import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pc_core
from pc_core import Bernoulli, Gaussian, Product, Sum, Table
from tests.algebra import exact, network, structured
from tests.circuits import random_dag, random_decision_tree, random_rows, under

SIZES = [2, 3, 2, 2, 3, 2, 2, 0]
GIVEN = np.array([np.nan] * 6 + [0, 0.4])
BUILDERS = [
    lambda seed: exact(random_dag(seed, SIZES)),
    lambda seed: exact(random_dag(seed, SIZES, width=1, zeros=True)),
    lambda seed: exact(random_decision_tree(seed, SIZES)),
    lambda seed: network(seed, SIZES, zeros=True),
    lambda seed: pc_core.hclt(random_rows(seed, SIZES, 80), 3, seed=seed),
    lambda seed: pc_core.power(structured(seed, SIZES, seed), 1),
]


@pytest.fixture(params=range(18))
def case(request):
    """Return a circuit, a random generator, and every row given the evidence with its chance."""
    circuit = BUILDERS[request.param % len(BUILDERS)](request.param)
    rows, masses = under(circuit.root, SIZES, GIVEN)
    return circuit, np.random.default_rng(request.param), rows, masses / masses.sum()


def test_cnf(case):
    circuit, random, rows, chances = case
    for count in 1, 3, 8:
        clauses = [
            {
                int(v): random.choice(SIZES[v], SIZES[v] - 1, replace=False)
                for v in random.choice(7, random.integers(1, 5), replace=False)
            }
            for _ in range(count)
        ]
        holds = np.all(
            [np.any([np.isin(rows[:, v], own) for v, own in c.items()], 0) for c in clauses], 0
        )
        found = pc_core.cnf_probability(circuit, clauses, given=GIVEN)
        assert found == pytest.approx(chances[holds].sum(), abs=1e-12)


def test_counts(case):
    circuit, random, rows, chances = case
    these, those, value = random.permutation(7)[:4], random.permutation(7)[:3], random.integers(2)
    mine, theirs = ((rows[:, group] == value).sum(1) for group in (these, those))
    options = {"value": value, "given": GIVEN}
    found = pc_core.count_probabilities(circuit, these, **options)
    assert_allclose(found, np.bincount(mine, chances, 5), atol=1e-12)
    for k in -1, 2, 5:
        assert pc_core.at_least(circuit, k, these, **options) == pytest.approx(
            chances[mine >= k].sum()
        )
    found = pc_core.more_than(circuit, these, those, **options)
    assert found == pytest.approx(chances[mine > theirs].sum())


def test_marginal_map(case):
    circuit, random, rows, chances = case
    for size in 1, 3, 4, 6:
        asked = random.permutation(6)[:size]
        states, owners = np.unique(rows[:, asked], axis=0, return_inverse=True)
        totals = np.bincount(owners, chances)
        found = pc_core.marginal_map(circuit, asked, given=GIVEN)
        assert found.log_prob == pytest.approx(math.log(totals.max()))
        assert totals[(states == found.values).all(1)] == pytest.approx(totals.max())


def test_marginal_map_beats_max_product_where_they_differ():
    terms = [Product([Table(0, a), Table(1, a)]) for a in ([1, 0], [0.1, 0.9], [0.1, 0.9])]
    circuit = exact(Sum(terms, [0.4, 0.3, 0.3]))
    assert circuit.map(approximate=True).tolist() == [[0, 0]]
    assert pc_core.marginal_map(circuit, [0, 1]).values == [1, 1]


def test_marginal_map_of_many_variables_matches_enumeration():
    circuit = pc_core.hclt(random_rows(0, [2] * 30, 200), 4).double()
    asked = list(range(0, 28, 2))
    rows = np.full((2**14, 30), np.nan)
    rows[:, asked] = np.indices([2] * 14).reshape(14, -1).T
    with torch.no_grad():
        logs = circuit.log_prob(rows)
    found = pc_core.marginal_map(circuit, asked, limit=2**12)
    assert found.values == rows[logs.argmax(), asked].tolist()


def test_small_tails_keep_their_precision_and_long_formulas_stay_cheap():
    coins = exact(Product([Bernoulli(v, 0.1) for v in range(200)]))
    tail = sum(math.comb(200, k) * 0.1**k * 0.9 ** (200 - k) for k in range(190, 201))
    assert pc_core.at_least(coins, 190, range(200)) == pytest.approx(tail, rel=1e-9, abs=0)
    no_neighbours = [{v: 0, v + 1: 0} for v in range(199)]
    expected = (np.linalg.matrix_power([[0.9, 0.1], [0.9, 0]], 200))[0].sum()
    assert pc_core.cnf_probability(coins, no_neighbours) == pytest.approx(expected)


def test_trivial_events():
    p = network(0, SIZES)
    assert pc_core.cnf_probability(p, []) == 1
    assert pc_core.cnf_probability(p, [{}]) == pc_core.cnf_probability(p, [{0: 0}, {0: 1}]) == 0
    assert pc_core.cnf_probability(p, [{0: 0}, {0: 1}, {1: 1, 2: 1}]) == 0
    assert pc_core.more_than(p, [0, 1], [1, 0]) == pc_core.more_than(p, [0], [0, 1]) == 0


def hard_formula():
    random = np.random.default_rng(0)
    clauses = [{int(v): 1 for v in random.choice(60, 3, replace=False)} for _ in range(80)]
    return pc_core.cnf_probability(pc_core.quad_tree((6, 10), 2, 64), clauses)


def tree():
    return network(0, SIZES)


REFUSALS = {
    "too many clauses span": hard_formula,
    "limit of 16 partial": lambda: pc_core.marginal_map(
        pc_core.quad_tree((6, 6), 2, 8), range(36), limit=16
    ),
    "needs a circuit that is smooth": lambda: pc_core.at_least(
        exact(Sum([Bernoulli(0, 0.5), Bernoulli(1, 0.5)])), 1, [0]
    ),
    "needs a circuit that is decomposable": lambda: pc_core.cnf_probability(
        exact(Product([Bernoulli(0, 0.5)] * 2)), [{0: 1}]
    ),
    "needs a circuit that is monotone": lambda: pc_core.marginal_map(exact(Table(0, [2, -1])), [0]),
    "needs discrete variables": lambda: pc_core.marginal_map(exact(Gaussian(0)), [0]),
    "variable 0 has no category 2": lambda: pc_core.cnf_probability(tree(), [{0: 2}]),
    "list of mappings": lambda: pc_core.cnf_probability(tree(), [[1, -2]]),
    "value must be a category": lambda: pc_core.at_least(tree(), 1, [0, 2], value=2),
    "each once": lambda: pc_core.count_probabilities(tree(), [0, 0]),
    "k must be a whole number": lambda: pc_core.at_least(tree(), [0, 1], 1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
