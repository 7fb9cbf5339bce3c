"""Columns whose offset or scale defeats float32, or the raw second moment in float64."""

import numpy as np
import pytest
import torch

import pc_core
from pc_core import Circuit, Evidence, Gaussian, GridGaussian, Product, Sum

OFFSETS = np.array([1.7e12, 51.50072])
SCALES = np.array([600, 2e-6])
# Subtracting the offsets again is exact, so both tables hold the same differences.
SHIFTED = OFFSETS + SCALES * np.random.default_rng(0).random((120, 2))
CENTRED = SHIFTED - OFFSETS
OPTIONS = {"epochs": 3, "progress": False}


def fit(circuit, rows, **options):
    circuit.fit(rows, **OPTIONS, **options)
    return circuit


LEARNERS = {
    "hclt": lambda rows: fit(pc_core.hclt(rows, 2), rows),
    "full": lambda rows: fit(pc_core.mixture(rows, 2, covariance="full"), rows),
    "low rank": lambda rows: fit(pc_core.mixture(rows, 2, covariance=1), rows),
    "adam": lambda rows: fit(pc_core.hclt(rows, 2), rows, method="adam"),
    "flow": lambda rows: fit(pc_core.flow_circuit(pc_core.hclt(rows, 2), 2), rows),
    "squared": lambda rows: fit(pc_core.Squared(pc_core.hclt(rows, 2)), rows).to_circuit(),
    "learn_spn": pc_core.learn_spn,
}


@pytest.mark.parametrize("name", LEARNERS)
def test_an_offset_changes_neither_the_fit_nor_the_moments(name):
    mask = np.ones_like(SHIFTED)
    mask[::7, 0] = 1 if name == "squared" else np.nan
    shifted = LEARNERS[name](SHIFTED * mask)
    centred = LEARNERS[name](CENTRED * mask)
    torch.testing.assert_close(shifted(SHIFTED), centred(CENTRED), atol=1e-3, rtol=0)
    for query_mask in [np.nan, np.nan], [1, np.nan], [np.nan, 1]:
        actual = shifted.moments(SHIFTED[:3] * query_mask)
        expected = centred.moments(CENTRED[:3] * query_mask)
        np.testing.assert_allclose(actual.mean.numpy() - OFFSETS, expected.mean, rtol=1e-3)
        np.testing.assert_allclose(actual.variance, expected.variance, rtol=1e-3)


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("leaf", [Gaussian(0), GridGaussian([0], [0], [1])], ids=repr)
def test_fitting_a_float32_gaussian_gives_the_sample_moments(leaf, column):
    circuit = Circuit(leaf)
    rows = SHIFTED[:, column, None]
    circuit.fit(rows)
    variance = CENTRED[:, column].var()
    assert circuit.moments().variance.item() == pytest.approx(variance, rel=1e-4, abs=0)
    expected = -0.5 * np.log(2 * np.pi * np.e * variance)
    assert circuit(rows).mean().item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("learn", [LEARNERS["hclt"], LEARNERS["adam"], pc_core.learn_spn])
def test_integer_timestamps_keep_their_spread(learn):
    steps = np.random.default_rng(0).integers(0, 600, (200, 1))
    circuit = learn(torch.tensor(1_700_000_000_000_000 + steps))
    assert circuit.moments().variance.sqrt().item() == pytest.approx(steps.std(), rel=0.5)


def test_conditional_variance_is_exact_far_from_the_marginal_mean():
    components = [
        Product([pc_core.Indicator(0, code), Gaussian(1, mean, 2)])
        for code, mean in enumerate([0, 1.7e12])
    ]
    variance = Circuit(Sum(components)).moments([[0, None], [1, None]]).variance
    assert variance[:, 1].tolist() == pytest.approx([4, 4])


@pytest.mark.parametrize(("mean", "std"), [(1.7e12, 171), (0, 1e-30), (0, 1e30)])
def test_default_dtype_represents_a_gaussian(mean, std):
    actual = Circuit(Gaussian(0, mean, std)).log_prob([mean + std]).item()
    assert actual == pytest.approx(-0.5 - np.log(std * np.sqrt(2 * np.pi)))


def test_default_dtype_represents_a_tiny_probability():
    assert Circuit(pc_core.Bernoulli(0, 1e-60))([1]).item() == pytest.approx(np.log(1e-60))


@pytest.mark.parametrize("value", [20230101, 0.1])
def test_observed_values_are_returned_exactly(value):
    circuit = Circuit(Product([Gaussian(0, 0, 1e7), Gaussian(1)]))
    row = [value, None]
    results = [circuit.impute(row), circuit.map(row), circuit.sample(2, row)]
    results += [circuit.moments(row).mean, circuit.impute(Evidence(row))]
    results += [circuit.impute(torch.from_numpy(np.array([value, 3])))]
    results += [pc_core.Squared(circuit).sample(1, row)]
    assert [result[0, 0].item() for result in results] == [value] * len(results)
    assert circuit.impute([0.5, None]).dtype == torch.float32


@pytest.mark.parametrize("container", [np.array, torch.tensor])
def test_integers_that_float64_would_round_are_refused(container):
    with pytest.raises(ValueError, match=r"exact up to 2\*\*53"):
        Circuit(Gaussian(0)).impute(container([2**53 + 1]))
