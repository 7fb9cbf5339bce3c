import numpy as np
import pytest
import torch

import pc_core
from pc_core import (
    Affine,
    Bernoulli,
    Evidence,
    Gaussian,
    MultivariateGaussian,
    Product,
    Spline,
    Sum,
    flow_circuit,
    transform,
)
from tests.algebra import exact
from tests.circuits import density, random_dag, random_rows

KNOTS = [-2, -0.5, 0.3, 2], [-2.5, -1.5, 0.8, 1.9], [0.9, 1.5, 0.7, 1.2]
EDGES = np.linspace(-12, 12, 24_001)
LINE, STEP = (EDGES[1:] + EDGES[:-1]) / 2, EDGES[1] - EDGES[0]


def spline(x, inputs, outputs, slopes):
    """Dolatabadi et al.'s formula, with λ = ½."""
    result = np.where(x < 0, outputs[0], outputs[-1]) + np.where(
        x < 0, slopes[0] * (x - inputs[0]), slopes[-1] * (x - inputs[-1])
    )
    for k in range(len(inputs) - 1):
        width, (low, high) = inputs[k + 1] - inputs[k], outputs[k : k + 2]
        end = np.sqrt(slopes[k] / slopes[k + 1])
        weight = (slopes[k] + end * slopes[k + 1]) / 2 * width / (high - low)
        middle, t = (low + end * high) / (1 + end), ((x - inputs[k]) / width).clip(0, 1)
        a, b = np.where(t < 0.5, [0.5 - t, weight * t], [weight * (1 - t), end * (t - 0.5)])
        own = np.where(t < 0.5, a * low + b * middle, a * middle + b * high) / (a + b)
        result = np.where((inputs[k] <= x) & (x <= inputs[k + 1]), own, result)
    return result


def chances(model, *rows):
    return model.log_prob(*rows).detach().exp().numpy()


def bent(seed, categories):
    model = flow_circuit(exact(random_dag(seed, categories)), pieces=6)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("log_slopes", "log_heights", "offset")):
                parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def along(model, row):
    """Return the densities as the row's first variable runs along the line."""
    rows = np.tile(np.array(row, float), (len(LINE), 1))
    rows[:, 0] = LINE
    return chances(model, rows)


@pytest.mark.parametrize("seed", range(3))
def test_a_transform_is_the_change_of_variables(seed):
    root, rows = random_dag(seed, [0, 2, 0]), random_rows(seed, [0, 2, 0], 200)
    affine = Affine([0, 2], [[-1.5, 0], [0, 0.5]], [0.2, -1])
    moved = transform(root, affine, Spline(0, *KNOTS), Affine([0], [[0.8]], 0.1))
    inner = -1.5 * rows[:, 0] + 0.2
    slope = (spline(inner + 1e-7, *KNOTS) - spline(inner - 1e-7, *KNOTS)) / 2e-7
    images = np.stack([0.8 * spline(inner, *KNOTS) + 0.1, rows[:, 1], rows[:, 2] / 2 - 1], 1)
    wanted = density(root, images)[:, 0] * slope * 0.8 * 1.5 * 0.5
    assert exact(moved).evaluate(rows).log_abs.exp().tolist() == pytest.approx(wanted, rel=1e-5)


def test_a_map_may_mix_the_variables_of_one_leaf():
    leaf = MultivariateGaussian([2, 0], [0.5, -1], [[1, 0.4], [0.4, 2]])
    root, matrix = Product([leaf, Gaussian(1)]), np.array([[1, 0, 2], [0, 3, 0], [-1, 0, 0.5]])
    rows = random_rows(0, [0] * 3, 20)
    wanted = density(root, rows @ matrix.T + 1)[:, 0] * abs(np.linalg.det(matrix))
    assert chances(exact(transform(root, Affine(range(3), matrix, 1))), rows) == pytest.approx(
        wanted
    )


def test_a_new_flow_circuit_is_the_same_distribution():
    circuit, rows = exact(random_dag(0, [0, 3, 0])), random_rows(0, [0, 3, 0], 50, 0.3)
    assert chances(flow_circuit(circuit), rows) == pytest.approx(chances(circuit, rows))


@pytest.mark.parametrize("seed", range(3))
def test_queries_agree_with_quadrature(seed, tmp_path):
    bent(seed, [0, 2, 0]).save(tmp_path / "model")
    model, row = pc_core.load(tmp_path / "model"), [np.nan, 1, 0.4]
    masses = along(model, row) * STEP
    assert along(model, [np.nan] * 3).sum() * STEP == pytest.approx(1, abs=1e-5)
    assert chances(model, row) == pytest.approx([masses.sum()], rel=1e-5)
    interval = Evidence(row, lower=[-0.5, None, None], upper=[1.25, None, None])
    for evidence, own in (row, masses), (interval, masses * (abs(LINE - 0.375) < 0.875)):
        assert chances(model, evidence) == pytest.approx([own.sum()], rel=1e-5)
        own = own / own.sum()
        mean, variance = (float(part[0, 0]) for part in model.moments(evidence))
        assert mean == pytest.approx(own @ LINE, abs=1e-4)
        assert variance == pytest.approx(own @ (LINE - mean) ** 2, abs=1e-4)
        drawn = np.sort(model.sample(10_000, evidence, seed=0)[:, 0].numpy())
        assert abs(drawn.searchsorted(EDGES[1:]) / 10_000 - own.cumsum()).max() < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_the_mode_of_a_leaf_is_its_highest_point(seed):
    random = np.random.default_rng(seed)
    inputs, outputs = random.uniform(0.2, 1.2, (2, 6)).cumsum(1) - 2.5
    model = exact(
        transform(Gaussian(0, 0.3), Spline(0, inputs, outputs, random.uniform(0.5, 2, 6)))
    )
    heights = along(model, [0])
    assert chances(model, model.map())[0] >= heights.max() * (1 - 1e-9)
    mode = model.map(Evidence(lower=[1], upper=[3]))
    assert 1 <= float(mode) <= 3
    assert chances(model, mode)[0] >= heights[abs(LINE - 2) < 1].max() * (1 - 1e-9)


def test_the_gradient_agrees_with_differences():
    model, rows = bent(0, [0, 2, 0]), random_rows(0, [0, 2, 0], 20, 0.2)
    model(rows).sum().backward()
    for parameter in model.parameters():
        first = (0,) * parameter.ndim
        with torch.no_grad():
            before = model(rows).sum()
            parameter[first] += 1e-7
            slope = (model(rows).sum() - before) / 1e-7
        assert float(parameter.grad[first]) == pytest.approx(float(slope), abs=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_splines_learn_skew_that_gaussians_cannot_in_any_unit(scale):
    rows = scale * np.random.default_rng(0).gamma(2, size=(2000, 2))
    gaussian = pc_core.mixture(rows[:1500], 1)
    plain = max(gaussian.fit(rows[:1500], rows[1500:], progress=False))
    flow = flow_circuit(gaussian)
    score = max(flow.fit(rows[:1500], rows[1500:], epochs=25, step_size=0.03, progress=False))
    best = (np.log(rows[1500:] / scale**2) - rows[1500:] / scale).sum(1).mean()
    assert plain + 0.2 < best - 0.06 < score
    assert "<svg" in flow.draw()


PAIR = Product([Gaussian(0), Gaussian(1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transform(PAIR, Affine([0, 1], [[1, 1], [0, 1]])), "τ-decomposable"),
        (lambda: transform(Sum([Gaussian(0), Gaussian(1)]), Spline(0, *KNOTS)), "smooth"),
        (lambda: transform(PAIR, Spline(2, *KNOTS)), "no variable 2"),
        (lambda: transform(Bernoulli(0, 0.5), Spline(0, *KNOTS)), "Gaussian"),
        (lambda: Spline(0, [0, 1, 2], [0, 2, 1]), "rise"),
        (lambda: Spline(0, [0, 0], [0, 1]), "rise"),
        (lambda: Affine([0, 1], np.ones((2, 2))), "invertible"),
        (lambda: flow_circuit(exact(Bernoulli(0, 0.5))), "Gaussian"),
        (lambda: flow_circuit(exact(PAIR), pieces=3), "even"),
        (lambda: flow_circuit(exact(PAIR)).log_prob(Evidence([0, 0], noise=1)), "noise"),
        (lambda: pc_core.entropy(flow_circuit(exact(PAIR))), "closed form"),
    ],
)
def test_what_would_not_stay_exact_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
