import itertools

import numpy as np
import pytest
import torch

import pc_core
from pc_core import Circuit, Evidence, Gaussian, Product, Sum
from tests import circuits
from tests.circuits import BUILDERS, build, random_rows, under

PLAIN_EM = {"batch_size": None, "tolerance": -np.inf}


def rows_for(circuit, count, missing=0.25):
    """Rows that the circuit allows, but would not often draw."""
    rows = random_rows(3, circuit.categories.tolist(), count, missing)
    return rows[circuit.log_prob(rows).isfinite().numpy()]


@pytest.mark.parametrize("name", BUILDERS)
def test_full_batch_em_never_lowers_the_likelihood(name):
    circuit = build(name)[0]
    rows = rows_for(circuit, 150)
    before = circuit.log_prob(rows).mean().item()
    history = circuit.fit(rows, epochs=12, smoothing=0, **PLAIN_EM)
    assert history[0] == pytest.approx(before, abs=1e-6)
    assert (np.diff([*history, circuit.log_prob(rows).mean().item()]) > -1e-9).all()
    assert history[-1] > history[0]
    assert circuit.evaluate(rows[0] * np.nan).log_abs.item() == pytest.approx(0, abs=1e-6)


def test_smoothed_em_never_lowers_the_log_posterior():
    circuit, _, categories = build("hclt")
    rows, smoothing, objectives = rows_for(circuit, 40), 5.0, []
    counts = [np.bincount(c[~np.isnan(c)].astype(int), minlength=3) for c in rows.T]
    usual = [(n[:c] + 1 / c) / (n.sum() + 1) for n, c in zip(counts, categories, strict=True)]
    for _ in range(15):
        prior = 0
        for node in pc_core.circuits.nodes.in_order(circuit.root):
            if isinstance(node, Sum):
                prior += np.log(node.arrays["weights"]).mean(1).sum()
            elif not node.children:
                prior += (np.log(node.arrays["values"]) @ usual[node.variables[0]]).sum()
        objectives.append(circuit.log_prob(rows).sum().item() + smoothing * prior)
        circuit.fit(rows, epochs=1, smoothing=smoothing, **PLAIN_EM)
    assert (np.diff(objectives) > -1e-9).all()


@pytest.mark.parametrize("name", ["mixture, mixed", "full covariance"])
def test_one_em_step_equals_enumerated_expectations(name):
    circuit, root, categories = build(name)
    rows = rows_for(circuit, 12)
    points, shares = [], []
    for row in rows:
        own, mass = under(root, categories, row)
        terms = circuits.density(root.children[0], own) * root.arrays["weights"]
        points.append(own)
        shares.append(terms / terms.sum(1, keepdims=True) * (mass / mass.sum())[:, None])
    points, shares = np.vstack(points), np.vstack(shares)
    circuit.fit(rows, epochs=1, smoothing=0, **PLAIN_EM)
    np.testing.assert_allclose(circuit.root.arrays["weights"][0], shares.sum(0) / len(rows))
    for leaf, (unit, share) in itertools.product(
        circuit.root.children[0].children, enumerate(shares.T)
    ):
        x = points[:, list(leaf.variables)]
        if "values" in leaf.arrays:
            expected = np.bincount(x[:, 0].astype(int), share) / share.sum()
            np.testing.assert_allclose(leaf.arrays["values"][unit], expected, atol=1e-7)
        else:
            np.testing.assert_allclose(
                leaf.arrays["mean"][unit], share @ x / share.sum(), atol=1e-7
            )
            expected = np.atleast_2d(np.cov(x.T, aweights=share, ddof=0))
            np.testing.assert_allclose(circuits.covariance(leaf.arrays, unit), expected, atol=1e-7)


def test_low_rank_em_reaches_a_stationary_point_with_missing_values():
    random = np.random.default_rng(0)
    rows = random.normal(size=(400, 1)) * [1, -1, 2, 0.5] + random.normal(size=(400, 4)) + 3
    rows[random.random(rows.shape) < 0.3] = np.nan
    circuit = pc_core.mixture(rows, 1, covariance=1)
    circuit.fit(rows, epochs=250, **PLAIN_EM)
    circuit.log_prob(rows).mean().backward()
    assert max(parameter.grad.abs().max() for parameter in circuit.parameters()) < 1e-4


@pytest.mark.parametrize("name", [name for name in BUILDERS if "zeros" not in name])
def test_gradients_equal_finite_differences(name):
    circuit, _, categories = build(name)
    rows = torch.tensor(rows_for(circuit, 6), requires_grad=0 in categories)
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(len(rows), generator=generator, dtype=torch.float64)
    soft = torch.rand(len(categories), max(categories), generator=generator)
    upper = [np.nan if name in circuits.MULTIVARIATE else 2.5] * len(categories)

    def loss():
        evidence = Evidence(rows, noise=0.3, soft=soft, upper=upper)
        conditional = circuit.log_prob(rows.detach(), given=Evidence(soft=soft))
        return (
            circuit.log_prob(rows) + circuit.log_prob(evidence)
        ) @ weights, conditional @ weights

    sum(loss()).backward()
    for tensor in [rows] * rows.requires_grad + list(circuit.parameters()):
        direction = torch.randn(tensor.shape, generator=generator).double() * (tensor != 0)
        direction *= torch.tensor(categories) == 0 if tensor is rows else 1
        ends = []
        with torch.no_grad():
            for shift in 1e-6, -2e-6, 1e-6:
                tensor += shift * direction
                ends.append(loss()[0] if tensor is rows else sum(loss()))
        slope = ((ends[0] - ends[1]) / 2e-6).item()
        assert (tensor.grad * direction).sum().item() == pytest.approx(slope, rel=1e-4, abs=1e-6)


def test_gradients_of_signed_weights():
    root = circuits.random_dag(1, [2, 3, 2], signed=True)
    circuit, rows = Circuit(root, dtype=torch.float64), random_rows(0, [2, 3, 2], 5, 0.3)
    circuit.evaluate(rows).log_abs.sum().backward()
    for parameter in circuit.parameters():
        with torch.no_grad():
            before, direction = circuit.evaluate(rows).log_abs.sum(), parameter.cos()
            parameter += 1e-8 * direction
            slope = (circuit.evaluate(rows).log_abs.sum() - before).item() / 1e-8
        assert (parameter.grad * direction).sum().item() == pytest.approx(slope, rel=1e-3, abs=1e-5)


@pytest.fixture(scope="module")
def clusters():
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 1500)
    means = np.array(
        [[0, 0, 1, 1, 0, 1], [0, 1, 0, 1, 1, 0], [1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 1, 1]]
    )
    truth = Circuit(
        Sum([Product([pc_core.Bernoulli(v, 0.05 + 0.9 * m) for v, m in enumerate(means.T)])])
    )
    rows = means[labels] ^ (random.random((1500, 6)) < 0.05)
    return rows[:1000], rows[1000:], labels[:1000], truth.log_prob(rows[1000:]).mean().item()


@pytest.mark.parametrize("method", ["em", "adam"])
def test_fitting_approaches_the_truth_and_keeps_the_best_epoch(clusters, method):
    train, valid, _, truth = clusters
    circuit = pc_core.hclt(train, 8)
    history = circuit.fit(train, valid, method=method, epochs=300, batch_size=100)
    assert len(history) < 300
    assert circuit.log_prob(valid).mean().item() == pytest.approx(max(history), abs=1e-4)
    assert max(history) > truth - 0.06


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimiser_of_the_users_own_keeps_a_distribution(clusters, fused):
    train, valid, _, truth = clusters
    circuit = pc_core.mixture(train, 8)
    optimiser = torch.optim.Adam(circuit.parameters(), lr=0.03, fused=fused)
    for _ in range(150):
        optimiser.zero_grad()
        (-circuit(train).mean()).backward()
        optimiser.step()
    everything = list(itertools.product([0, 1], repeat=6))
    assert circuit.log_prob(everything).exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert circuit.log_prob(valid).mean() > truth - 0.1


@pytest.mark.parametrize("method", ["em", "adam"])
def test_fitting_keeps_determinism_and_frozen_layers(method):
    circuit = build("decision tree, mixed")[0]
    frozen = next(layer for layer in circuit.layers if layer.node_type is Gaussian)
    before = frozen.requires_grad_(False).mean.clone()
    circuit.fit(rows_for(circuit, 50), method=method, epochs=3)
    assert circuit.is_deterministic
    assert torch.equal(frozen.mean, before)


@pytest.mark.parametrize("covariance", ["diagonal", "full", 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_empty_and_distant_columns(covariance, dtype):
    random = np.random.default_rng(0)
    rows = np.tile([0, 2.7, np.nan, 0, 0], (200, 1)).astype(dtype)
    rows[:, 3], rows[:, 4] = 1e4 + random.normal(size=200), 1e-5 * random.normal(size=200)
    for circuit in pc_core.mixture(rows, 3, covariance=covariance), pc_core.hclt(rows, 3):
        circuit.fit(rows, epochs=10)
        assert circuit.log_prob(rows).isfinite().all()
        assert circuit.log_prob([1, 2.8, 1, 1e4, 0]).isfinite()
        mean, variance = (part[0].numpy() for part in circuit.moments())
        np.testing.assert_allclose(mean[[1, 3]], [2.7, 1e4], rtol=1e-4)
        np.testing.assert_allclose(variance[3:], rows[:, 3:].astype(float).var(0), rtol=0.1)


def test_distilling_labels_gives_the_counts_of_each_class(clusters):
    train, _, labels, _ = clusters
    circuit = pc_core.mixture(train, 2)
    classes = labels // 2
    circuit.distill(train, classes[:, None], smoothing=0)
    found = np.array([leaf.arrays["values"][:, 1] for leaf in circuit.root.children[0].children]).T
    expected = np.array([train[classes == c].mean(0) for c in (0, 1)])
    np.testing.assert_allclose(found[found[:, 0].argsort()], expected, rtol=1e-5)


@pytest.mark.parametrize("form", ["by column", "function", "some scopes"])
def test_distilling_a_tree_from_informative_features(clusters, form):
    train, valid, labels, truth = clusters
    features = np.eye(4)[labels]
    teacher = {
        "by column": features[:, None].repeat(6, 1),
        "function": lambda variables: features + 0.0,
        "some scopes": lambda variables: features if len(variables) > 2 else None,
    }[form]
    circuit = pc_core.quad_tree((1, 2, 3), 2, 4)
    circuit.distill(train, teacher)
    assert circuit.log_prob(valid).mean() > truth - 0.06


def test_features_of_the_wrong_shape_are_refused(clusters):
    with pytest.raises(ValueError, match=r"shape \[1000, F\]"):
        pc_core.mixture(clusters[0], 2).distill(clusters[0], np.zeros((5, 2)))


def test_a_teacher_is_asked_about_a_latents_own_column_or_else_its_region(clusters):
    asked, rows = [], clusters[0]

    def teacher(variables):
        asked.append(variables)
        return rows[:, variables]

    pc_core.hclt(rows, 2).distill(rows, teacher)
    assert sorted(asked) == [[column] for column in range(6)]
    asked.clear()
    pc_core.quad_tree((1, 4), 2, 2).distill(rows[:, :4], teacher)
    assert sorted(asked) == [[0, 1], [0, 1, 2, 3], [2, 3]]


def test_range_smoothing_keeps_each_ranges_mass_and_shares_it_among_neighbours():
    random = np.random.default_rng(0)
    train, test = (
        random.normal([90, 160], 25, (n, 2)).clip(0, 255).astype(int) for n in (300, 3000)
    )
    plain, smooth = (pc_core.mixture(train, 1, categories=256) for _ in range(2))
    plain.fit(train, epochs=1, **PLAIN_EM)
    smooth.fit(train, epochs=1, range_smoothing=30, **PLAIN_EM)
    masses = (circuit.marginals().view(2, 32, 8).sum(2) for circuit in (plain, smooth))
    torch.testing.assert_close(*masses)
    assert smooth.log_prob(test).mean() > plain.log_prob(test).mean() + 0.1


def test_adam_fits_tables_of_many_rare_categories():
    rows = np.random.default_rng(0).geometric(0.05, (4000, 1)).clip(0, 255)
    shares = np.unique(rows, return_counts=True)[1] / len(rows)
    circuit = pc_core.quad_tree((1, 1), 256, 1)
    circuit.fit(rows, method="adam", epochs=20)
    assert circuit.log_prob(rows).mean().item() == pytest.approx(shares @ np.log(shares), abs=0.02)


def test_adam_fits_signed_weights():
    wide, narrow = Gaussian(0, 0, 2), Gaussian(0, 0, 0.5)
    circuit = Circuit(Sum([wide, narrow], [1, -0.01]))
    rows = np.random.default_rng(0).normal(size=(500, 1)) * 0.5
    rows += 1.5 * np.sign(rows)
    history = circuit.fit(rows, method="adam", epochs=16)
    assert history[-1] > history[0] + 0.1
    assert circuit.root.arrays["weights"].min() < -0.05


def test_many_adam_steps_leave_the_weights_normalised():
    rows = random_rows(0, [3] * 5, 100)
    circuit = pc_core.hclt(rows, 4)
    circuit.fit(rows, method="adam", step_size=0.1, batch_size=4, epochs=10, tolerance=-np.inf)
    assert circuit.evaluate([None] * 5).log_abs.item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("covariance", ["diagonal", "full", 1])
def test_adam_does_not_depend_on_the_columns_units(covariance):
    rows, units = np.random.default_rng(0).normal(size=(300, 3)), np.array([1e-3, 1, 1e3])
    plain, scaled = (
        pc_core.mixture(x, 2, covariance=covariance).fit(x, method="adam", epochs=5)
        for x in (rows, rows * units)
    )
    assert scaled == pytest.approx(plain, abs=0.01)
