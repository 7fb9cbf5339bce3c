import numpy as np
import pytest
import torch

import pc_core
from pc_core import Bernoulli, Circuit, Product, Sum, Table
from pc_core.circuits.nodes import in_order
from tests.algebra import distribution, exact, grid
from tests.circuits import BUILDERS, build, density, random_rows

SIZES = [2, 3, 2, 2, 3, 2]


def chances(model, rows):
    return model.log_prob(rows).detach().double().exp().numpy()


def clustered(count, seed=0):
    """Return rows of two independent groups of columns, and their true distribution."""
    random = np.random.default_rng(0)

    def group(columns):
        tables = [Table(v, 0.05 + random.dirichlet([0.3] * SIZES[v], 3)) for v in columns]
        return Sum([Product(tables)])

    masses = distribution(exact(Product([group([0, 2, 4]), group([1, 3, 5])])), SIZES)
    chosen = np.random.default_rng(seed).choice(len(masses), count, p=masses)
    return grid(SIZES)[0][chosen], masses


def divergence(masses, model):
    found = density(model.root, grid(SIZES)[0])[:, 0]
    assert found.sum() == pytest.approx(1, abs=1e-5)
    return masses @ np.log(masses / found)


LEARNERS = {
    "learn_spn": pc_core.learn_spn,
    "cutset": lambda rows: pc_core.cutset_network(rows, min_rows=100),
    "bagging": lambda rows: pc_core.bagging(pc_core.learn_spn, rows, 3),
}


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_finds_the_distribution(name, missing):
    rows, masses = clustered(8000)
    rows[np.random.default_rng(0).random(rows.shape) < missing] = np.nan
    model = LEARNERS[name](rows)
    assert (model.is_smooth, model.is_decomposable) == (True, True)
    assert model.is_deterministic == (name == "cutset")
    assert divergence(masses, model) < 0.03


def test_learn_spn_splits_independent_groups_first():
    root = pc_core.learn_spn(clustered(8000)[0]).root
    top = next(node for node in reversed(in_order(root)) if len(node.children) > 1)
    scopes = [sorted({v for n in in_order(own) for v in n.variables}) for own in top.children]
    assert isinstance(top, Product)
    assert sorted(scopes) == [[0, 2, 4], [1, 3, 5]]


def test_learn_spn_fits_continuous_and_constant_columns_and_repeats_itself():
    random = np.random.default_rng(0)
    group = random.integers(0, 2, 3000)
    noise = random.normal(size=(2, 3000))
    rows = np.stack([group, 1e3 + 6 * group + noise[0], noise[1] - 5 * group, 0 * group], 1)
    model = pc_core.learn_spn(rows[:2000])
    best = np.log(0.5) - (noise[:, 2000:] ** 2 + np.log(2 * np.pi)).sum(0).mean() / 2
    assert np.log(chances(model, rows[2000:])).mean() == pytest.approx(best, abs=0.03)
    assert (chances(model, rows) == chances(pc_core.learn_spn(rows[:2000]), rows)).all()


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("rows", [[[0, 1]], [[1]] * 200, [[0, 0, 0]] * 300, [[0, 1], [1, 0]] * 300])
def test_degenerate_tables_give_distributions(name, rows):
    model = LEARNERS[name](rows)
    assert chances(model, grid(model.categories.tolist())[0]).sum() == pytest.approx(1, abs=1e-5)


def test_decisions_capture_what_no_tree_can():
    rows = random_rows(0, [2] * 3, 4000)
    rows[:, 2] = rows[:, 0] != rows[:, 1]
    assert pc_core.entropy(pc_core.cutset_network(rows)) == pytest.approx(np.log(4), abs=0.02)
    assert pc_core.entropy(pc_core.chow_liu(rows)) == pytest.approx(np.log(8), abs=0.02)


@pytest.mark.parametrize("total", [1, 5, 1e60])
def test_an_ensemble_mixes_the_normalised_members(total):
    members = [exact(Table(0, [0.9 * total, 0.1 * total])), exact(Bernoulli(0, 0.9))]
    assert chances(pc_core.ensemble(members), [[1]]) == pytest.approx([0.5])
    valid = [[1]] * 7000 + [[0]] * 3000
    assert chances(pc_core.ensemble(members, valid), [[1]]) == pytest.approx([0.7], abs=1e-3)


def test_bagging_takes_members_that_saw_different_categories():
    rows = [[0, 1]] * 20 + [[1, 0]] * 20 + [[5, 0]]
    model = pc_core.bagging(pc_core.chow_liu, rows, 8, valid=rows)
    assert chances(model, grid([6, 2])[0]).sum() == pytest.approx(1, abs=1e-5)
    assert chances(model, [5, 0])[0] > 0


@pytest.mark.parametrize("name", BUILDERS)
def test_growing_without_noise_keeps_the_distribution(name):
    circuit, _, categories = build(name)
    rows = random_rows(0, categories, 30, 0.2)
    grown = pc_core.grow(circuit, noise=0)
    assert chances(grown, rows) == pytest.approx(chances(circuit, rows))
    assert np.isfinite(chances(pc_core.grow(circuit), rows)).all()


@pytest.mark.parametrize("share", [{"edges": 0.4}, {"edges": 0.2, "units": 0.4}])
@pytest.mark.parametrize("name", ["mixture", "hclt", "rat tucker, mixed", "poon-domingos"])
def test_pruning_leaves_a_smaller_distribution(name, share):
    circuit, root, categories = build(name)
    pruned = pc_core.prune(circuit, random_rows(0, categories, 200), **share)
    before, after = (
        sum(np.count_nonzero(n.arrays["weights"]) for n in in_order(own) if isinstance(n, Sum))
        for own in (root, pruned.root)
    )
    assert after < before
    points, volumes = grid(categories)
    assert density(pruned.root, points)[:, 0] @ volumes == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("share", [{"edges": 0.34}, {"units": 0.34}])
def test_pruning_goes_by_flow_and_not_by_weight(share):
    leaves = [Bernoulli(v, [0.99, 0.5, 0.01]) for v in range(4)]
    pruned = pc_core.prune(exact(Sum([Product(leaves)], [0.1, 0.3, 0.6])), [[1] * 4], **share)
    assert chances(pruned, [1] * 4) == pytest.approx([0.25 * 0.99**4 + 0.75 * 0.5**4])


def test_flows_are_the_posteriors_of_the_edges():
    circuit = exact(Sum([Bernoulli(0, [0.9, 0.2])], [0.25, 0.75]))
    root, flows = circuit.flows([[1], [1], [None]])
    assert flows[root][0] == pytest.approx([2 * 0.6 + 0.25, 2 * 0.4 + 0.75])


def test_growing_lets_a_fit_go_further():
    rows, masses = clustered(8000)
    small = pc_core.mixture(rows, 2)
    small.fit(rows, progress=False)
    grown = pc_core.grow(small)
    grown.fit(rows, progress=False)
    assert divergence(masses, grown) < divergence(masses, small) / 2


def tree():
    return pc_core.chow_liu(torch.tensor([[0, 1], [1, 0], [1, 1]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc_core.learn_spn([[0, 1]], significance=2), "significance"),
        (lambda: pc_core.learn_spn([]), "empty"),
        (lambda: pc_core.cutset_network([[0.5, 1]]), "discrete"),
        (lambda: pc_core.ensemble([]), "one or more"),
        (lambda: pc_core.ensemble([tree(), exact(Bernoulli(0, 0.5))]), "same variables"),
        (lambda: pc_core.prune(tree(), [[0, 1]]), "edges"),
        (lambda: pc_core.prune(tree(), [[0, 1], [1, 0]], units=0.5), "impossible"),
        (lambda: pc_core.grow(Circuit(Table(0, [2, -1]))), "monotone"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
