import numpy as np
import pytest
import torch

import pc_core
from pc_core import Circuit, Evidence, Gaussian, MultivariateGaussian, Product, Squared, Sum, Table
from tests.algebra import MIXED, SIZES, exact, grid, structured, values
from tests.circuits import density, random_decision_tree, random_rows, under


def squares(circuit, categories):
    found = values(circuit, categories) ** 2
    return found / (found @ grid(categories)[1])


def chances(model, *rows):
    return model.log_prob(*rows).detach().exp().numpy()


@pytest.mark.parametrize("categories", [SIZES, MIXED])
@pytest.mark.parametrize("seed", range(4))
def test_a_square_is_normalised_and_sums_out_exactly(categories, seed):
    circuit = structured(seed, categories, tree=seed, signed=True, zeros=seed > 1)
    model, (points, volumes) = Squared(circuit), grid(categories)
    wanted, total = squares(circuit, categories), values(circuit, categories) ** 2 @ volumes
    assert chances(model, points) == pytest.approx(wanted, abs=1e-12)
    for row in random_rows(seed, categories, 4, 0.5):
        allowed, masses = under(circuit.root, categories, row)
        mass = masses @ density(circuit.root, allowed)[:, 0]
        assert chances(model, row) == pytest.approx([mass / total], abs=1e-12)


def test_a_square_of_correlated_leaves_integrates_to_one():
    covariances = [[[1, 0.5], [0.5, 1]], [[0.5, -0.2], [-0.2, 0.7]]]
    leaf = MultivariateGaussian([0, 1], [[0, 0], [0.5, -0.3]], covariances)
    circuit = exact(Sum([leaf], [1, -0.7]))
    assert chances(Squared(circuit), grid([0, 0])[0]) == pytest.approx(squares(circuit, [0, 0]))


@pytest.mark.parametrize("categories", [SIZES, MIXED])
def test_the_gradient_agrees_with_differences(categories):
    model, rows = Squared(structured(0, categories, signed=True)), random_rows(0, categories, 9)
    model(rows).sum().backward()
    for parameter in model.parameters():
        first = (0,) * parameter.ndim
        with torch.no_grad():
            before = model(rows).sum()
            parameter[first] += 1e-7
            slope = (model(rows).sum() - before) / 1e-7
        assert float(parameter.grad[first]) == pytest.approx(float(slope), rel=1e-3, abs=1e-4)


def test_samples_follow_the_square():
    categories = [0, 3]
    leaves = [Gaussian(0, [0, 0.3], [1, 0.6]), Table(1, [[1, 2, -1], [2, 1, 1]])]
    circuit = exact(Sum([Product(leaves)], [1, -0.6]))
    points, volumes = grid(categories)
    masses = squares(circuit, categories) * volumes
    drawn = Squared(circuit).sample(6000, seed=0).numpy()
    for feature in (lambda x: x[:, 1] == 2), (lambda x: np.cos(2 * x[:, 0]) * (x[:, 1] == 0)):
        assert feature(drawn).mean() == pytest.approx(feature(points) @ masses, abs=0.02)
    given = Squared(circuit).sample(3000, [None, 1], seed=0).numpy()
    own = masses * (points[:, 1] == 1)
    assert given.mean(0) == pytest.approx(own @ points / own.sum(), abs=0.05)


def test_subtracting_mass_fits_a_ring_that_two_added_components_cannot(tmp_path):
    random = np.random.default_rng(0)
    angle, radius = random.uniform(0, 2 * np.pi, 2000), random.normal(2, 0.4, 2000)
    rows = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    start = Circuit(Sum([Product([Gaussian(v, 0, [2, 1]) for v in (0, 1)])], [1, -0.1]))
    model, added = Squared(start), pc_core.mixture(rows, 2)
    options = {"epochs": 20, "step_size": 0.05, "progress": False}
    score = max(model.fit(rows[:1500], rows[1500:], **options))
    assert score > max(added.fit(rows[:1500], rows[1500:], progress=False)) + 0.2
    model.save(tmp_path / "ring")
    loaded, (points, volumes) = pc_core.load(tmp_path / "ring"), grid([0, 0])
    assert loaded.log_prob(rows[1500:]).mean().item() == pytest.approx(score, abs=1e-4)
    assert chances(loaded, points) @ volumes == pytest.approx(1, abs=1e-4)


def test_many_variables_do_not_underflow():
    tables = 1e-3 * np.random.default_rng(0).uniform(0.5, 1, (400, 3, 2))
    weights, scaled = np.array([1, -0.5, 2]), 1e3 * tables
    model = Squared(exact(Sum([Product([Table(v, t) for v, t in enumerate(tables)])], weights)))
    total = weights @ (scaled @ scaled.mT).prod(0) @ weights
    wanted = (weights @ scaled[..., 1].prod(0)) ** 2 / total
    assert chances(model, [1] * 400) == pytest.approx([wanted], rel=1e-8, abs=0)


def test_complete_rows_do_not_need_the_square_to_be_built():
    rows = random_rows(0, [2] * 40, 50)
    model = Squared(pc_core.hclt(rows, 64))
    assert model.log_prob(rows).isfinite().all()
    with pytest.raises(ValueError, match="limit"):
        model.to_circuit()


def signed():
    return Squared(structured(0, SIZES, signed=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Squared(exact(random_decision_tree(0, SIZES))), "structured-decomposable"),
        (lambda: Squared(exact(Sum([Table(0, [1, 2])] * 2, [1, -1]))), "zero everywhere"),
        (lambda: Squared(Table(0, [1, 2])), "Circuit"),
        (lambda: signed().fit([[0, 0, 0, 0, None]]), "complete rows"),
        (lambda: signed().fit([[0] * 5], method="em"), "EM cannot"),
        (lambda: signed().sample(1, Evidence([0] * 5)), "plain row"),
    ],
)
def test_what_cannot_be_squared_or_done_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
