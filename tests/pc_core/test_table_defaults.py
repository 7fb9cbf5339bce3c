"""Column types, overfitting and size limits, with default arguments."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_wine

import pc_core
from pc_core import Circuit, Gaussian

ROW_COUNT = 300
CYCLE = np.arange(ROW_COUNT)
COLUMNS = {
    "binary": (CYCLE % 2, 2),
    "rating": (1 + CYCLE % 5, 6),
    "cylinders": (np.array([3, 4, 6, 8])[CYCLE % 4], 9),
    "month": (1 + CYCLE % 12, 13),
    "label": (CYCLE % 50, 50),
    "year": (2007 + CYCLE % 3, 0),
    "grams": (2700 + 25 * (CYCLE % 140), 0),
    "age": (18 + CYCLE % 40, 0),
    "percentage": (CYCLE % 101, 0),
    "sparse count": ((CYCLE % 7) ** 2, 0),
    "negative": (CYCLE % 5 - 2, 0),
    "identifier": (CYCLE, 0),
}


@pytest.mark.parametrize("dtype", [int, np.float32])
def test_only_category_codes_are_categorical(dtype):
    rows = np.stack([values for values, _ in COLUMNS.values()], 1).astype(dtype)
    actual = dict(zip(COLUMNS, pc_core.mixture(rows, 1).categories.tolist(), strict=True))
    assert actual == {name: expected for name, (_, expected) in COLUMNS.items()}


def test_pixels_share_their_categories():
    digits = load_digits().images[:100]
    for rows, expected in (digits, 17), (digits.reshape(100, 64), 17), (digits * 15, 256):
        assert pc_core.mixture(rows, 1).categories.tolist() == [expected] * 64


def test_years_and_grams_are_fitted_as_measurements():
    generator = np.random.default_rng(0)
    grams = (generator.normal(4200, 800, ROW_COUNT) / 25).round() * 25
    rows = np.stack([COLUMNS["year"][0], grams], 1).astype(int)
    circuit = pc_core.hclt(rows, 8)
    circuit.fit(rows)
    np.testing.assert_allclose(circuit.moments().variance.sqrt()[0], rows.std(0), rtol=0.1)
    typical, tiny, large, next_year = circuit([[2008, 3710], [2008, 3], [2008, 7000], [2010, 3710]])
    assert tiny < typical - 8
    assert min(large, next_year) > typical - 30


@pytest.mark.parametrize("learn", [pc_core.chow_liu, pc_core.cutset_network])
def test_discrete_learners_refuse_measurements_and_accept_many_codes(learn):
    with pytest.raises(ValueError, match=r"column 1 .* not category codes"):
        learn(np.stack([CYCLE % 2, COLUMNS["year"][0]], 1))
    assert learn(np.stack([CYCLE % 2, CYCLE % 100], 1)).categories.tolist() == [2, 100]


def test_bagged_members_infer_the_column_types_of_the_whole_table():
    rows = np.zeros((60, 3))
    rows[:12, 0] = range(12)
    rows[7, 1] = 0.5
    rows[9, 2] = -1
    circuit = pc_core.bagging(lambda sample: pc_core.mixture(sample, 1), rows, 12)
    assert circuit.categories.tolist() == [12, 0, 0]


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (pc_core.hclt, "em"),
        (pc_core.hclt, "adam"),
        (pc_core.mixture, "em"),
        (lambda rows: pc_core.mixture(rows, covariance="full"), "em"),
        (lambda rows: pc_core.mixture(rows, covariance=2), "em"),
    ],
)
def test_fitting_wine_without_validation_rows_beats_independent_gaussians(build, method):
    train, test = np.split(np.random.default_rng(0).permutation(load_wine().data), [124])
    baseline = torch.distributions.Normal(*map(torch.tensor, (train.mean(0), train.std(0))))
    circuit = build(train)
    circuit.fit(train, method=method)
    assert circuit(test).mean() > baseline.log_prob(torch.tensor(test)).sum(1).mean()


def test_held_out_rows_count_in_the_final_parameters():
    rows = np.random.default_rng(0).normal(3, 2, (20, 1))
    circuit = Circuit(Gaussian(0))
    circuit.fit(rows)
    assert [part.item() for part in circuit.moments()] == pytest.approx([rows.mean(), rows.var()])


def test_narrow_distant_clusters_keep_their_own_std():
    rows = np.random.default_rng(0).normal(1e4 * (CYCLE[:80, None] % 2), 0.1)
    circuit = Circuit(pc_core.Sum([Gaussian(0, [2e3, 8e3], 3e3)]))
    circuit.fit(rows)
    leaf = circuit.root.children[0]
    np.testing.assert_allclose(
        np.exp(leaf.arrays["log_std"]), [rows[::2].std(), rows[1::2].std()], rtol=1e-3
    )


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_gaussian_smoothing_adds_rows_of_the_columns_moments(covariance):
    rows = np.random.default_rng(0).multivariate_normal([5, 9], [[1, 0.9], [0.9, 1]], 30)
    circuit = pc_core.mixture(rows, 1, covariance=covariance)
    circuit.fit(rows, epochs=1, gaussian_smoothing=10)
    scatter = np.cov(rows.T, ddof=0) * (1 if covariance == "full" else np.eye(2))
    expected = (30 * scatter + 10 * np.diag(rows.var(0))) / 40
    normal = torch.distributions.MultivariateNormal(*map(torch.tensor, (rows.mean(0), expected)))
    torch.testing.assert_close(circuit(rows), normal.log_prob(torch.tensor(rows)))


IDENTIFIERS = np.arange(4000)[:, None].repeat(8, 1)
OVERSIZED = {
    "identifiers": lambda: pc_core.chow_liu(IDENTIFIERS),
    "declared identifiers": lambda: pc_core.chow_liu(IDENTIFIERS, categories=4000),
    "cutset network": lambda: pc_core.cutset_network(IDENTIFIERS, categories=4000),
    "joint counts": lambda: pc_core.hclt(IDENTIFIERS, categories=4000, bins=None),
    "categories": lambda: pc_core.chow_liu([[0, 1]], categories=[3, 10**8]),
    "learn_spn": lambda: pc_core.learn_spn([[0, 1]], categories=[3, 10**8]),
    "padding": lambda: pc_core.mixture([[0] * 1000], 1, categories=[2] * 999 + [10**6]),
    "indicator": lambda: pc_core.Indicator(0, 10**10),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_categories_are_refused_before_allocation(name):
    with pytest.raises(ValueError, match=r"the limit is|not category codes|from 0 to 1,048,575"):
        OVERSIZED[name]()
