import itertools
import math

import numpy as np
import pytest
import torch

import pc_core
from pc_core import (
    DPP,
    Bernoulli,
    Categorical,
    Circuit,
    Determinantal,
    Evidence,
    GeneratingCircuit,
    Product,
    Sum,
    Table,
)
from tests.algebra import exact
from tests.circuits import density, random_dag, random_rows

TERMS = {
    (0, 1, 2): 0.16,
    (0, 1): 0.04,
    (0, 2): 0.08,
    (0,): 0.02,
    (1, 2): 0.48,
    (1,): 0.12,
    (2,): 0.08,
    (): 0.02,
}


def assignments(count):
    return np.array(list(itertools.product([0.0, 1.0], repeat=count)))


def agreeing(rows, points):
    return ((rows[:, None] == points) | np.isnan(rows)[:, None]).all(2)


def chances(model, *rows):
    return model.log_prob(*rows).detach().exp().numpy()


def kernel(seed, size, skew=0.0):
    factor, other = np.random.default_rng(seed).normal(size=(2, size, size)) / size**0.5
    return factor @ factor.T + skew * (other - other.T)


def minors(matrix, points):
    found = [np.linalg.det(matrix[np.ix_(row > 0, row > 0)]) for row in points]
    return np.array(found) / np.linalg.det(matrix + np.eye(len(matrix)))


def z(variable, constant=0.0, slope=1.0):
    return Table(variable, [constant, slope])


def factored():
    """TERMS as (0.1 (z0 + 1)(6 z1 + 1) - 0.4 z0 z1)(0.8 z2 + 0.2)."""
    pair = Sum([Product([z(0, 1), z(1, 1, 6)]), Product([z(0), z(1)])], [0.1, -0.4])
    return Product([pair, z(2, 0.2, 0.8)])


def cancelling():
    """TERMS again, with squares of z0 that cancel."""
    square, difference = Product([z(0), z(0)]), Product([z(0, 1), z(0, -1)])
    return Sum([factored(), square, difference, z(0, 1, 0)], [1, 0.3, -0.3, -0.3])


FORMS = {
    "terms": lambda: GeneratingCircuit.from_terms(TERMS),
    "negative weight": lambda: GeneratingCircuit(factored()),
    "not decomposable": lambda: GeneratingCircuit(cancelling()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_marginal_is_a_sum_of_coefficients(form, tmp_path):
    FORMS[form]().save(tmp_path / "model")
    model, points = pc_core.load(tmp_path / "model"), assignments(3)
    masses = np.array([TERMS[tuple(row.nonzero()[0].tolist())] for row in points])
    rows = np.array(list(itertools.product([0, 1, np.nan], repeat=3)))
    assert chances(model, [1, 0, None]) == pytest.approx([0.10])
    assert chances(model, rows) == pytest.approx(agreeing(rows, points) @ masses)
    assert chances(model, [[1, None, None], [None, 1, None]], [None, 0, None]) == pytest.approx(
        [0.5, 0]
    )
    place = np.array([0.3, -2, 5])
    assert float(model.polynomial(place)) == pytest.approx((place**points).prod(1) @ masses)


@pytest.mark.parametrize("seed", range(4))
def test_a_binary_circuit_converts_to_its_generating_polynomial(seed):
    root, points = random_dag(seed, [2] * 6, zeros=True), assignments(6)
    model, masses = GeneratingCircuit(exact(root)), density(root, points)[:, 0]
    rows, places = random_rows(seed, [2] * 6, 20, 0.4), random_rows(seed, [0] * 6, 5)
    assert chances(model, rows) == pytest.approx(agreeing(rows, points) @ masses / masses.sum())
    assert model.polynomial(places).numpy() == pytest.approx(
        (places[:, None] ** points).prod(2) @ masses
    )


def test_a_variable_that_a_term_lacks_is_zero_there():
    model = GeneratingCircuit(Sum([z(0), Product([z(1), z(3, 1)])], [2, 1]))
    rows = [[1, 0, 0, 0], [0, 1, 0, 1], [1, 1, 0, 0], [None, None, 1, None]]
    assert chances(model, rows) == pytest.approx([0.5, 0.25, 0, 0])
    assert model.to_circuit().marginals()[0, :, 1].tolist() == pytest.approx([0.5, 0.5, 0, 0.25])


@pytest.mark.parametrize("decomposable", [True, False])
def test_a_hundred_variables_keep_their_smallest_probabilities(decomposable):
    high, low = np.random.default_rng(0).uniform(0.01, 0.99, (2, 100))
    parts = [Product([Bernoulli(v, p) for v, p in enumerate(own)]) for own in (high, low)]
    extra = [] if decomposable else [z(0, 1, 0)]
    model = GeneratingCircuit(Product([Sum([*parts, parts[0]], [0.9, 0.4, -0.3]), *extra]))
    rows = np.vstack([random_rows(0, [2] * 100, 6, 0.2), np.ones(100), np.zeros(100)])
    first, second = (np.nanprod(rows * p + (1 - rows) * (1 - p), 1) for p in (high, low))
    assert chances(model, rows) == pytest.approx(0.6 * first + 0.4 * second, rel=1e-9, abs=0)


@pytest.mark.parametrize("skew", [0, 0.7])
def test_a_dpp_answers_as_its_minors_do(skew):
    matrix, points = kernel(0, 6, skew), assignments(6)
    model, masses = DPP(matrix), minors(matrix, points)
    assert model.kernel.numpy() == pytest.approx(matrix)
    assert chances(model, points) == pytest.approx(masses)
    rows = random_rows(1, [2] * 6, 30, 0.5)
    weights = agreeing(rows, points) * masses
    assert chances(model, rows) == pytest.approx(weights.sum(1))
    posterior = weights @ points / weights.sum(1, keepdims=True)
    assert model.marginals(rows)[..., 1].numpy() == pytest.approx(posterior)
    assert model.moments(rows).mean.numpy() == pytest.approx(posterior)
    soft = np.random.default_rng(0).uniform(0.1, 2, (1, 6, 2))
    likelihoods = soft[0, np.arange(6), points.astype(int)].prod(1)
    assert chances(model, Evidence(soft=soft)) == pytest.approx([likelihoods @ masses])


def test_a_dpp_of_low_rank_gives_larger_sets_no_probability():
    factor = np.random.default_rng(0).normal(size=(5, 2))
    points = assignments(5)
    found = chances(DPP(factor @ factor.T), points)
    assert (found[points.sum(1) > 2] == 0).all()
    assert found == pytest.approx(minors(factor @ factor.T, points), abs=1e-12)


def test_a_circuit_of_dpps_is_sampled_and_saved(tmp_path):
    left, right = ([kernel(seed + k, 3, 0.5) for k in (0, 1)] for seed in (0, 2))
    leaves = [Determinantal([4, 0, 2], left), Determinantal([1, 3, 5], right)]
    exact(Sum([Product(leaves)], [0.3, 0.7])).save(tmp_path / "model")
    model, points = pc_core.load(tmp_path / "model"), assignments(6)
    masses = sum(
        weight * minors(a, points[:, [4, 0, 2]]) * minors(b, points[:, [1, 3, 5]])
        for weight, a, b in zip([0.3, 0.7], left, right, strict=True)
    )
    assert chances(model, points) == pytest.approx(masses)
    row = np.array([np.nan, 1, np.nan, np.nan, 0, np.nan])
    wanted = agreeing(row[None], points)[0] * masses
    drawn = model.sample(20_000, row, seed=0).numpy()
    assert agreeing(drawn, points).mean(0) == pytest.approx(wanted / wanted.sum(), abs=0.012)
    assert "<svg" in model.draw()


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_a_dpp_of_a_hundred_items_is_sound_at_any_scale(scale):
    matrix = scale * (kernel(0, 100) + 0.01 * np.eye(100))
    model, identity = DPP(matrix), np.eye(100)
    rows = np.vstack([random_rows(0, [2] * 100, 5), np.ones(100), np.zeros(100)])
    wanted = [np.linalg.slogdet(matrix[np.ix_(row > 0, row > 0)])[1] for row in rows]
    below = np.linalg.slogdet(matrix + identity)[1]
    assert model.log_prob(rows).tolist() == pytest.approx(np.array(wanted) - below, abs=1e-7)
    # Absence has the marginal kernel (I + L)⁻¹.
    absent = np.linalg.slogdet(np.linalg.inv(matrix + identity)[:60, :60])[1]
    assert model.log_prob([0] * 60 + [None] * 40).item() == pytest.approx(absent, abs=1e-7)


def test_the_gradient_of_a_dpp_agrees_with_differences():
    model, rows = DPP(kernel(0, 4, 0.5)), random_rows(0, [2] * 4, 12, 0.3)
    model(rows).sum().backward()
    for parameter in model.parameters():
        with torch.no_grad():
            before = model(rows).sum()
            parameter[0, 0, 2, 1] += 1e-7
            slope = (model(rows).sum() - before) / 1e-7
        assert float(parameter.grad[0, 0, 2, 1]) == pytest.approx(float(slope), abs=1e-4)


@pytest.mark.parametrize("options", [{"latents": 1, "symmetric": True}, {"latents": 2}])
def test_fitting_recovers_a_dpp(options):
    matrix, points = 3 * kernel(0, 5), assignments(5)
    masses = minors(matrix, points)
    train = points[np.random.default_rng(0).choice(len(points), 4000, p=masses)]
    model = pc_core.dpp_mixture(train, **options)
    before = masses @ np.log(masses / chances(model, points))
    model.fit(train, epochs=12, batch_size=500, step_size=0.05, progress=False)
    assert masses @ np.log(masses / chances(model, points)) < min(0.02, before / 5)


def test_fitting_keeps_a_generating_circuit_normalised():
    model, points = GeneratingCircuit(factored()), assignments(3)
    history = model.fit(points, epochs=40, step_size=0.03, progress=False)
    assert history[-1] > history[0] + 0.2
    assert chances(model, points).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GeneratingCircuit(Product([z(0), z(0)])), "multilinear"),
        (lambda: GeneratingCircuit(Categorical(0, [0.2, 0.3, 0.5])), "binary"),
        (lambda: GeneratingCircuit(z(0, 2, -1)).log_prob([1]), "negative"),
        (lambda: GeneratingCircuit(Product([z(0, 2, -1), z(0, 1, 0)])).log_prob([1]), "negative"),
        (lambda: GeneratingCircuit(cancelling()).fit([[0, 0, 0]]), "decomposable"),
        (lambda: GeneratingCircuit(cancelling()).to_circuit(), "decomposable"),
        (lambda: GeneratingCircuit("z"), "node"),
        (lambda: GeneratingCircuit.from_terms({}), "terms"),
        (lambda: DPP([[1, 2], [2, 1]]), "semidefinite"),
        (lambda: DPP([[0, 1], [1, 0]]), "semidefinite"),
        (lambda: DPP([[1e-12, 0], [0, -1e-12]]), "semidefinite"),
        (lambda: DPP([[1, 2, 3]]), "shape"),
        (lambda: DPP([[math.nan]]), "finite"),
        (lambda: DPP(np.eye(2)).map(), "MAP"),
        (lambda: DPP(np.eye(2)).log_prob([2, 0]), "2"),
        (lambda: DPP(np.eye(2)).fit([[0, 1]], method="em"), "EM cannot"),
        (lambda: Circuit(Determinantal([0, 1], np.zeros((2, 2)))).sample(1, [1, 0]), "ity 0"),
    ],
)
def test_what_is_no_distribution_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
