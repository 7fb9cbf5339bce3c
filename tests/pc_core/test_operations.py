import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pc_core
from pc_core import (
    Bernoulli,
    Evidence,
    Gaussian,
    Indicator,
    LowRankGaussian,
    MultivariateGaussian,
    Polynomial,
    Product,
    Sum,
    Table,
)
from tests.algebra import MIXED, SIZES, computed, exact, grid, network, structured, values
from tests.circuits import density, random_dag, random_decision_tree, random_rows, under

KINDS = pytest.mark.parametrize("categories", [SIZES, MIXED], ids=["discrete", "mixed"])


def check(circuit, expected, categories, total=True):
    points, volumes = grid(categories)
    step = max(1, len(points) // 300)
    scale = abs(expected).max()
    assert_allclose(computed(circuit, points[::step]), expected[::step], 1e-9, 1e-13 * scale)
    if total:
        integral = computed(circuit, [None] * len(categories))[0]
        assert integral == pytest.approx(expected @ volumes, rel=1e-6, abs=1e-12 * scale)


@KINDS
@pytest.mark.parametrize("seed", range(12))
def test_products_of_compatible_circuits(categories, seed):
    options = {"tree": seed, "signed": seed % 2, "zeros": seed % 3 == 0}
    p, q = structured(0, categories, **options), structured(1, categories, **options)
    product = pc_core.multiply(p, q)
    check(product, values(p, categories) * values(q, categories), categories)
    assert product.is_smooth
    assert product.is_structured_decomposable
    assert product.is_compatible(p)


@pytest.mark.parametrize("seed", range(8))
def test_a_factorised_mixture_multiplies_any_decomposable_circuit(seed):
    p = exact(random_dag(seed, SIZES, signed=seed % 2))
    q = pc_core.mixture(random_rows(seed, SIZES, 50), 3, seed=seed)
    for pair in (p, q), (q, p):
        check(pc_core.multiply(*pair), values(p, SIZES) * values(q, SIZES), SIZES)


def test_products_over_other_variables_and_other_numbers_of_categories():
    p = structured(0, SIZES[:3])
    q = exact(Sum([Product([Table(1, [[1, 2], [3, 4]]), Table(4, [[1, 0, 2], [5, 1, 1]])])]))
    rest = exact(Bernoulli(3, 0.3))
    product = pc_core.multiply(pc_core.multiply(p, q), rest)
    check(product, values(p, SIZES) * values(q, SIZES) * values(rest, SIZES), SIZES)


def test_circuits_of_one_deterministic_shape_multiply_without_growing():
    p = exact(random_decision_tree(0, SIZES))
    assert not p.is_structured_decomposable
    square = pc_core.multiply(p, p)
    check(square, values(p, SIZES) ** 2, SIZES)
    assert square.is_deterministic
    tree = pc_core.chow_liu(random_rows(0, [40] * 6, 500))
    sizes = [sum(x.numel() for x in c.parameters()) for c in (tree, pc_core.multiply(tree, tree))]
    assert sizes[1] < 1.1 * sizes[0]


def test_products_and_powers_of_multivariate_gaussians():
    a = MultivariateGaussian([0, 1], [[0, 1], [1, -1]], [[1, 0.5], [0.5, 0.8]])
    b = LowRankGaussian([1, 0], [0.5, 0], [[0.7], [-0.4]], [0.6, 0.9])
    p, q = exact(Sum([a], [0.3, 0.9])), exact(b)
    check(pc_core.multiply(p, q), values(p, [0, 0]) * values(q, [0, 0]), [0, 0])
    check(pc_core.power(q, 1.7), values(q, [0, 0]) ** 1.7, [0, 0])


def test_a_product_of_distant_gaussians_keeps_its_scale_and_answers_every_query(tmp_path):
    near, far = (exact(Sum([Gaussian(0, [m, m + 1])])) for m in (1e6, 1e6 + 200))
    pc_core.multiply(near, far).save(tmp_path)
    product = pc_core.load(tmp_path)
    assert product.log_partition == pytest.approx(-(199**2) / 4 - math.log(8 * math.pi**0.5))
    assert product.moments().mean.item() == pytest.approx(1e6 + 100.5)
    assert product.map(approximate=True).item() == pytest.approx(1e6 + 100.5)
    rows = product.sample(2000, seed=0)
    assert rows.std().item() == pytest.approx(0.5**0.5, rel=0.05)
    before = product.log_prob(rows).mean().item()
    for method in "adam", "em":
        product.fit(rows, method=method, epochs=2)
        assert product.log_prob(rows).mean().item() == pytest.approx(before, abs=0.01)


@KINDS
def test_sums(categories):
    p, q = structured(0, categories), structured(1, categories, tree=1)
    expected = 2 * values(p, categories) - 0.5 * values(q, categories)
    check(pc_core.add([p, q], [2, -0.5]), expected, categories)


@KINDS
@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_natural_powers(categories, exponent):
    p = structured(2, categories, signed=True)
    check(pc_core.power(p, exponent), values(p, categories) ** exponent, categories)


@KINDS
@pytest.mark.parametrize("exponent", [0.5, 2.3, 0, -1.5])
def test_real_powers_are_restricted_to_the_support(categories, exponent):
    p = network(1, categories, zeros=True)
    own = values(p, categories)
    assert (own == 0).any()
    raised = pc_core.power(p, exponent)
    expected = np.where(own > 0, own, 1) ** exponent * (own > 0)
    check(raised, expected, categories, total=exponent > 0 or 0 not in categories)
    assert raised.is_deterministic


@KINDS
@pytest.mark.parametrize("seed", range(3))
def test_logarithms_and_quotients(categories, seed):
    p, discrete = network(seed, categories), 0 not in categories
    for q in network(9, categories, zeros=True), exact(random_decision_tree(seed, categories)):
        own = values(q, categories)
        check(pc_core.log(q), np.log(np.where(own > 0, own, 1)), categories, total=discrete)
    q = network(9, categories, zeros=True)
    own = values(q, categories)
    expected = values(p, categories) / np.where(own > 0, own, np.inf)
    check(pc_core.divide(p, q), expected, categories, total=discrete)


def test_the_exponential_of_a_linear_circuit():
    quadratic = Polynomial(1, [[0.2, 0.5, -0.7], [1, -1, 0]])
    inner = Sum([Table(0, [1, -2]), quadratic, Table(2, [0.3, 0, 1])], [0.5, 1, 0.3, -1])
    linear = exact(Sum([inner, Polynomial(3, [0, 0, -1]), Table(0, [0, 1])], [1, 0.4, 2]))
    a, x, b, y = grid(MIXED)[0].T
    curve = 0.2 + 0.5 * x - 0.7 * x**2 + 0.3 * (1 - x) - 0.4 * y**2
    expected = 0.5 - 1.5 * a + 2 * a + curve - np.array([0.3, 0, 1])[b.astype(int)]
    check(linear, expected, MIXED, total=False)
    check(pc_core.exp(linear), np.exp(expected), MIXED)
    assert pc_core.exp(linear).sample(2, seed=0).isfinite().all()


def test_a_polynomial_times_a_density_has_exact_moments():
    weighted = pc_core.multiply(exact(Gaussian(0, 1, 0.8)), exact(Polynomial(0, [1, -1, 2])))
    x, volumes = grid([0])[0][:, 0], grid([0])[1]
    masses = values(exact(Gaussian(0, 1, 0.8)), [0]) * (1 - x + 2 * x**2) * volumes
    mean = masses @ x / masses.sum()
    found = weighted.moments()
    assert found.mean.item() == pytest.approx(mean)
    assert found.variance.item() == pytest.approx(masses @ (x - mean) ** 2 / masses.sum())


@pytest.mark.parametrize("seed", range(6))
def test_marginal_circuits(seed):
    p = exact(random_dag(seed, MIXED, signed=seed == 5, zeros=seed == 4))
    upper, soft = np.array([np.nan, np.nan, np.nan, 0.4]), np.ones((4, 3))
    soft[2] = 0.2, 1, 0.5
    given = Evidence(upper=upper, soft=soft)
    kept = pc_core.marginal(p, [2, 1], given)
    whole = under(p.root, MIXED, np.full(4, np.nan), soft, upper=upper)[1].sum()
    for row in [np.nan, 0.3, 0, np.nan], [np.nan, -1, 2, np.nan]:
        expected = under(p.root, MIXED, np.array(row), soft, upper=upper)[1].sum() / whole
        assert computed(kept, row)[0] == pytest.approx(expected)


def test_a_chain_deeper_than_the_stack_multiplies():
    chain = pc_core.HMM.random(2, 2, seed=0).to_circuit(1500)
    rows = chain.sample(3, seed=0)
    with torch.no_grad():
        found = pc_core.multiply(chain, chain).evaluate(rows).log_abs
        assert_allclose(found, 2 * chain.log_prob(rows), 1e-5)


def test_the_oracle_agrees_on_a_built_product():
    p, q = structured(0, SIZES), structured(1, SIZES)
    built = density(pc_core.multiply(p, q).root, grid(SIZES)[0])[:, 0]
    assert_allclose(built, values(p, SIZES) * values(q, SIZES))


def mixed():
    return structured(0, SIZES)


def wide(latents):
    return pc_core.quad_tree((4, 4), 2, latents)


def flat(count):
    return exact(Sum([Product([Bernoulli(v, 0.5) for v in range(4)]) for _ in range(count)]))


REFUSALS = {
    "product needs compatible": lambda: pc_core.multiply(mixed(), structured(0, SIZES, tree=3)),
    "that is decomposable": lambda: pc_core.multiply(
        mixed(), exact(Product([Bernoulli(0, 0.5)] * 2))
    ),
    "natural power needs a circuit that is structured-decomposable": lambda: pc_core.power(
        exact(random_dag(4, SIZES)), 2
    ),
    "real power needs a circuit that is deterministic": lambda: pc_core.power(mixed(), 0.5),
    "logarithm needs a circuit that is deterministic": lambda: pc_core.log(mixed()),
    "logarithm needs a circuit that is monotone": lambda: pc_core.log(exact(Table(0, [1, -1]))),
    "quotient needs a circuit that is deterministic": lambda: pc_core.divide(mixed(), mixed()),
    "exponential needs a circuit that is linear": lambda: pc_core.exp(mixed()),
    "zero everywhere": lambda: pc_core.multiply(exact(Indicator(0, 0)), exact(Indicator(0, 1))),
    "discrete in one circuit": lambda: pc_core.multiply(mixed(), exact(Gaussian(0))),
    "takes a Circuit, not Bernoulli": lambda: pc_core.multiply(mixed(), Bernoulli(0, 0.5)),
    "exponent must be a finite number": lambda: pc_core.power(mixed(), math.nan),
    "limit for a natural power": lambda: pc_core.power(mixed(), 1000),
    "too large for float64": lambda: pc_core.power(exact(Table(0, [1e-9, 1])), -50),
    "no closed form": lambda: pc_core.log(exact(pc_core.SplineGaussian(0))),
    "is not finite": lambda: pc_core.log(exact(Gaussian(0))).evaluate([None]),
    "numbers; the limit is": lambda: pc_core.multiply(wide(256), wide(256)),
    "pairs of nodes; the limit is": lambda: pc_core.multiply(flat(600), flat(600)),
    "no variable 9": lambda: pc_core.marginal(mixed(), [9]),
    "one row of evidence": lambda: pc_core.marginal(mixed(), [0], np.zeros((2, 5))),
    "has probability 0": lambda: pc_core.marginal(exact(Indicator(0, 0)), [0], [1]),
    "both kept and observed": lambda: pc_core.marginal(exact(Gaussian(0)), [0], [1]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
