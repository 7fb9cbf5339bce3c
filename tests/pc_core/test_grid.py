"""Grid Gaussians and their fast posteriors, against dense algebra in float64."""

import itertools
import math

import numpy as np
import pytest
import torch

import pc_core
from pc_core import Circuit, Evidence, GridGaussian, MultivariateGaussian, Product, Sum
from pc_core.circuits.denoising import GridMixture, Pattern

ROWS, COLUMNS, UNITS, COARSE = 3, 4, 3, 3
CELLS = ROWS * COLUMNS


def wave(i, j):
    cells = itertools.product(range(ROWS), range(COLUMNS))
    values = [
        math.cos(math.pi * i * (y + 0.5) / ROWS) * math.cos(math.pi * j * (x + 0.5) / COLUMNS)
        for y, x in cells
    ]
    return np.array(values) / np.linalg.norm(values)


def twins(seed, dtype=torch.float64):
    """Return a mixture of two grid leaves, the same with dense leaves, and its parts."""
    random = np.random.default_rng(seed)
    grids, denses, means, covariances = [], [], [], []
    for variables in range(CELLS), range(CELLS, 2 * CELLS):
        std, gain = random.uniform(0.3, 2, (ROWS, COLUMNS)), random.uniform(0.6, 1.6, UNITS)
        mean, correlation = random.normal(size=(UNITS, CELLS)) / 2, np.eye(COARSE)
        correlation[0, 1:] = correlation[1:, 0] = 0.6, -0.3
        lowest = [(0, 0), (0, 1), (1, 0)]
        order = lowest + [cell for cell in np.ndindex(ROWS, COLUMNS) if cell not in lowest]
        waves, whole = np.stack([std[cell] * wave(*cell) for cell in order]), np.eye(CELLS)
        whole[:COARSE, :COARSE] = correlation
        means.append(mean)
        covariances.append(gain[:, None, None] ** 2 * (waves.T @ whole @ waves))
        grids.append(GridGaussian(variables, mean, std, correlation, gain))
        denses.append(MultivariateGaussian(variables, mean, covariances[-1]))
    weights = random.dirichlet(np.ones(UNITS))
    grid, dense = (Circuit(Sum([Product(x)], weights), dtype=dtype) for x in (grids, denses))
    joint = np.zeros((UNITS, 2 * CELLS, 2 * CELLS))
    joint[:, :CELLS, :CELLS], joint[:, CELLS:, CELLS:] = covariances
    return grid, dense, (weights, np.hstack(means), joint)


def posterior_mean(parts, measure, noise, observed):
    """Return E[x] given `observed` = `measure` x + noise of those deviations."""
    logs, means = [], []
    for weight, mean, covariance in zip(*parts, strict=True):
        seen, error = (
            measure @ covariance @ measure.T + np.diag(noise**2),
            observed - measure @ mean,
        )
        solved = np.linalg.solve(seen, error)
        logs.append(math.log(weight) - (error @ solved + np.linalg.slogdet(seen)[1]) / 2)
        means.append(mean + covariance @ measure.T @ solved)
    return torch.tensor(logs).softmax(0) @ torch.tensor(np.stack(means))


def evidence(seed, missing, noisy, shared):
    random = np.random.default_rng(seed)
    shape = 1 if shared else 5, 2 * CELLS
    values = np.where(random.random(shape) < missing, np.nan, random.normal(size=(5, 2 * CELLS)))
    return Evidence(values, (random.random(shape) < noisy) * random.uniform(0.1, 2, shape))


KINDS = [(0, 0, True), (0.4, 0, True), (0.3, 0.5, True), (0.3, 0.5, False), (1, 0, True)]


@pytest.mark.parametrize("kind", KINDS)
def test_queries_equal_those_of_dense_leaves(kind):
    (grid, dense, _), given = twins(0), evidence(1, *kind)
    torch.testing.assert_close(grid.log_prob(given), dense.log_prob(given))
    torch.testing.assert_close(grid.moments(given), dense.moments(given))
    torch.testing.assert_close(grid.map(given, True), dense.map(given, True))


@pytest.mark.parametrize("kind", KINDS[:4])
def test_gradients_equal_finite_differences(kind):
    (grid, _, _), given = twins(2), evidence(3, *kind)
    grid.log_prob(given).sum().backward()
    for parameter in grid.layers[0].parameters():
        direction = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) * 1e-6
        with torch.no_grad():
            before = grid.log_prob(given).sum()
            parameter += direction
            change = grid.log_prob(given).sum() - before
        assert float(change) == pytest.approx(float((parameter.grad * direction).sum()), rel=1e-3)


def test_samples_have_the_posterior_moments():
    (grid, dense, _), given = twins(4), evidence(5, 0.4, 0.5, True)
    row = Evidence(given.values[0], given.noise[0])
    drawn, expected = grid.sample(20_000, row, seed=0), dense.moments(row)
    torch.testing.assert_close(drawn.mean(0), expected.mean[0], atol=0.05, rtol=0)
    torch.testing.assert_close(drawn.var(0), expected.variance[0], atol=0.01, rtol=0.06)


@pytest.mark.parametrize(("method", "missing"), [("em", 0), ("em", 0.3), ("adam", 0)])
def test_fitting_comes_near_the_source(method, missing):
    source, fitted = twins(6)[0], twins(7)[0]
    train, test = source.sample(2000, seed=0), source.sample(2000, seed=1)
    # A few patterns, since each costs a factorisation.
    gaps = torch.rand(2000, 2 * CELLS, generator=torch.Generator().manual_seed(0)) < missing
    batch_size = None if method == "em" else 100
    fitted.fit(train.masked_fill(gaps, math.nan), method=method, epochs=15, batch_size=batch_size)
    with torch.no_grad():
        before, after, best = (p.log_prob(test).mean() for p in (twins(7)[0], fitted, source))
    # EM shares the fine means, which differ in the source.
    assert best - after < min(1.6, (best - before) / 5)


def test_a_saved_circuit_opens_the_same(tmp_path):
    grid, given = twins(8)[0], evidence(9, 0.3, 0.3, False)
    grid.save(tmp_path)
    assert torch.equal(pc_core.load(tmp_path).log_prob(given), grid.log_prob(given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("exact", "averages"), [(0, 0), (5, 0), (CELLS, 0), (0, 3), (2, 3)])
def test_prepared_posteriors_are_exact_at_every_level(exact, averages, dtype):
    (grid, _, parts), random = twins(10, dtype), np.random.default_rng(11)
    noise = random.uniform(0.3, 1, CELLS) * (random.permutation(CELLS) >= exact)
    means, rows = random.random((averages, CELLS)), random.normal(size=(4, 2 * CELLS))
    pattern = Pattern(
        GridMixture(grid), torch.tensor(noise), torch.tensor(means) if averages else None
    )
    posterior, identity = pattern.given(torch.tensor(rows)), np.eye(CELLS)
    sure, unsure = (
        np.kron(np.eye(2), x)
        for x in (np.vstack([identity[noise == 0], means]), identity[noise > 0])
    )
    tolerance = {"atol": 2e-4 if dtype == torch.float32 else 1e-8, "rtol": 0, "check_dtype": False}
    expected = [posterior_mean(parts, sure, np.zeros(len(sure)), sure @ row) for row in rows]
    torch.testing.assert_close(posterior.mean(), torch.stack(expected), **tolerance)
    for level in 0.2, 1.0, 30.0:
        noisy = rows + level * np.tile(noise, 2) * random.normal(size=rows.shape)
        deviations = np.concatenate([np.zeros(len(sure)), level * unsure @ np.tile(noise, 2)])
        expected = [
            posterior_mean(
                parts, np.vstack([sure, unsure]), deviations, np.hstack([sure @ y, unsure @ z])
            )
            for y, z in zip(rows, noisy, strict=True)
        ]
        found, _ = posterior.denoise(torch.tensor(noisy).to(dtype), level)
        torch.testing.assert_close(found, torch.stack(expected), **tolerance)


def test_wrong_shapes_and_other_circuits_are_refused():
    with pytest.raises(ValueError, match="std must have 4 entries"):
        GridGaussian(range(4), np.zeros(4), np.ones((3, 2)))
    with pytest.raises(ValueError, match="positive definite"):
        GridGaussian(range(4), np.zeros(4), np.ones(4), [[1, 2], [2, 1]])
    with pytest.raises(ValueError, match="not a mixture"):
        GridMixture(twins(0)[1])
