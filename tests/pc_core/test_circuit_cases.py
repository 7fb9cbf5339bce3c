"""Worked values, extremes of scale, and mistakes."""

import copy
import math

import numpy as np
import pytest
import torch

import pc_core
from pc_core import (
    Bernoulli,
    Categorical,
    Circuit,
    Evidence,
    Gaussian,
    Indicator,
    LowRankGaussian,
    MultivariateGaussian,
    Outer,
    Product,
    Sum,
)
from tests.circuits import build

NAN = math.nan


def twins(weights=(0.5, 0.5), count=2):
    parts = [Product([Bernoulli(v, p) for v in range(count)]) for p in (0.9, 0.1)]
    return Circuit(Sum(parts, weights=weights)).requires_grad_(False)


def decision():
    branches = [Product([Indicator(0, x), Bernoulli(1, p)]) for x, p in [(0, 0.5), (1, 0.9)]]
    return Circuit(Sum(branches, [0.6, 0.4])).requires_grad_(False)


@pytest.mark.parametrize("weights", [(0.5, 0.5), (7, 7), (1e-30, 1e-30), None])
def test_a_mixture_of_twins(weights):
    p = twins(weights)
    assert p.log_prob([[1, 1], [NAN, NAN]]).tolist() == pytest.approx([math.log(0.41), 0], abs=1e-6)
    samples = p.sample(20_000, evidence=[1, NAN], seed=0)
    assert samples.mean(0).tolist() == pytest.approx([1, 0.82], abs=0.01)


def test_map_is_not_the_heavier_branch():
    best = decision().map([NAN, NAN])
    assert best.tolist() == [[1, 1]]
    assert decision().log_prob(best).exp().item() == pytest.approx(0.36)


@pytest.mark.parametrize(
    "structure", [pc_core.hclt, pc_core.mixture, pc_core.rat_spn, pc_core.chow_liu]
)
def test_marginals_under_unlikely_evidence(structure):
    rows = torch.randint(2, (50, 200), generator=torch.Generator().manual_seed(0)).float()
    p = structure(rows[1:]).requires_grad_(False)
    row = rows[0].index_fill(0, torch.tensor([7, 150]), NAN)
    assert p.log_prob(row) < -120
    marginals = p.marginals(row, variables=[150, 7])[0]
    assert marginals.sum(1).tolist() == pytest.approx([1, 1])
    for found, variable in zip(marginals, (150, 7), strict=True):
        ratio = (p.log_prob(row.index_fill(0, torch.tensor(variable), 1)) - p.log_prob(row)).exp()
        assert found[1].item() == pytest.approx(ratio.item(), rel=2e-4)


@pytest.mark.parametrize("width", [1, 2])
def test_impossible_evidence(width):
    p = Circuit(Sum([Product([Indicator(0, [1] * width), Bernoulli(1, [0.5] * width)])]))
    rows = [[1, 1], [0, NAN]]
    assert p.log_prob(rows).tolist() == [pytest.approx(math.log(0.5)), -math.inf]
    for query in (
        p.marginals,
        p.moments,
        p.impute,
        lambda x: p.sample(3, x),
        lambda x: p.map(x, True),
    ):
        with pytest.raises(ValueError, match="row 1 has probability 0"):
            query(rows)
    with pytest.raises(ValueError, match="probability 0"):
        p.log_prob([NAN, 1], given=[0, NAN])
    with pytest.raises(ValueError, match="probability 0"):
        p.fit(rows)
    p.log_prob(rows)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in p.parameters())


def log_domain(node, rows):
    """An oracle for complete rows, in float64 logarithms."""
    inputs = [log_domain(child, rows) for child in node.children]
    arrays = {name: torch.tensor(array).double() for name, array in node.arrays.items()}
    if isinstance(node, Sum):
        return (torch.cat(inputs, 1)[:, None] + arrays["weights"].log()).logsumexp(2)
    if inputs:
        return sum(inputs)
    x = rows[:, node.variables[0]].double()
    if isinstance(node, Gaussian):
        return torch.distributions.Normal(arrays["mean"], arrays["log_std"].exp()).log_prob(
            x[:, None]
        )
    return arrays["values"].log()[:, x.long()].T


@pytest.mark.parametrize("categories", [4, 0])
@pytest.mark.parametrize("weights", ["dense", "identity"])
@pytest.mark.parametrize("structure", ["quad tree", "mixture"])
def test_3072_sharp_leaves(structure, weights, categories):
    rows = torch.randint(4, (4, 3072), generator=torch.Generator().manual_seed(0)).float()
    if structure == "mixture":
        p = pc_core.mixture(rows, 4, categories=categories)
    else:
        p = pc_core.quad_tree((3, 32, 32), categories, 4)
    with torch.no_grad():
        for name, parameter in p.named_parameters():
            if name.endswith("log_std"):
                parameter.fill_(math.log(0.01))
            elif name.endswith("table"):
                parameter[:, :-1] = torch.eye(4) + 1e-30
            elif name.endswith("weights") and weights == "identity" and parameter.shape[1] == 4:
                parameter[:] = torch.eye(4)
    torch.testing.assert_close(
        p.log_prob(rows).double(), log_domain(p.root, rows)[:, 0], rtol=1e-5, atol=0
    )
    rows[:, ::2] = NAN
    assert all(x.isfinite().all() for x in (*p.moments(rows), p.sample(2, rows, seed=0)))
    assert np.isfinite(p.fit(rows, epochs=2)).all()


def test_a_unit_that_underflows_and_then_wins():
    """The second state is 1e-600 times less likely, until the last token rules out the first."""
    emission = [[1 - 1e-6, 1e-6, 0], [1e-6, 0.5 - 1e-6, 0.5]]
    p = pc_core.HMM([0.5, 0.5], torch.eye(2), emission).to_circuit(101)
    expected = 100 * math.log(1e-6) + 2 * math.log(0.5)
    rows = [[2] + [0] * 100, [0] * 100 + [2], [1] * 101]
    assert p.log_prob(rows)[:2].tolist() == pytest.approx([expected] * 2, rel=1e-6)
    assert p.marginals([2, NAN] + [0] * 99)[0, 1, 2].item() == pytest.approx(0.5)


def test_a_chain_of_10000_nodes_needs_no_recursion():
    node = Bernoulli(0, 0.5)
    for variable in range(1, 5000):
        node = Product([node, Bernoulli(variable, 0.5)])
    assert Circuit(node).log_prob(torch.ones(5000)).item() == pytest.approx(5000 * math.log(0.5))


def test_far_tails_and_tiny_likelihoods():
    p = Circuit(Gaussian(0, 0, 1), dtype=torch.float64)
    tail = Evidence(lower=[50.0])
    assert p.log_prob(tail).item() == pytest.approx(
        -1250 - math.log(50 * math.sqrt(2 * math.pi)), abs=1e-3
    )
    assert p.moments(tail).mean.item() == pytest.approx(50.02, abs=1e-3)
    assert p.sample(2000, tail, seed=0).mean().item() == pytest.approx(50.02, abs=3e-3)
    soft = Evidence(soft={0: [1e-200, 3e-200]})
    assert twins().log_prob(soft).item() == pytest.approx(math.log(2e-200))
    assert twins().marginals(soft)[0, 0].tolist() == pytest.approx([0.25, 0.75])


def test_rows_in_any_form():
    p = pc_core.quad_tree((1, 2, 2), 2, 3)
    rows = np.array([[0, 1, 1, 0], [1, 1, 0, 0]])
    forms = [rows.astype(kind) for kind in (bool, np.uint8, np.uint16, np.float16, float, object)]
    forms += [
        rows.tolist(),
        rows.reshape(2, 1, 2, 2),
        rows.reshape(2, 2, 2),
        rows[::-1].copy()[::-1],
    ]
    forms += [torch.tensor(rows).bfloat16(), Evidence(rows)]
    for form in forms:
        assert torch.equal(p.log_prob(form), p.log_prob(rows))
    assert p.log_prob(rows[:0]).shape == (0,)
    assert p.marginals(rows[:0]).shape == (0, 4, 2)
    assert p.sample(0).shape == (0, 4)


def test_queries_leave_their_rows_alone():
    for rows in torch.tensor([[NAN], [1.0]]), torch.tensor([[0], [1]]):
        before = rows.clone()
        Circuit(Bernoulli(0, 0.3)).impute(rows)
        torch.testing.assert_close(rows, before, equal_nan=True)


def test_changed_parameters_are_noticed():
    p = twins()
    clone = copy.deepcopy(p)
    assert p.log_prob([1, NAN]).exp().item() == pytest.approx(0.5)
    with torch.inference_mode():
        p.load_state_dict(twins([3, 1]).state_dict())
        assert p.log_prob([1, NAN]).exp().item() == pytest.approx(0.7)
    assert p.double().log_prob([1, NAN]).dtype == torch.float64
    assert clone.log_prob([1, NAN]).exp().item() == pytest.approx(0.5)


A, B = Bernoulli(0, 0.5), Bernoulli(1, 0.5)
SIGNED = Sum([Bernoulli(0, 0.5), Bernoulli(0, 0.99)], [2, -1.5])
MISTAKES = {
    r"shape \[N, 2\], not \[1, 3\]": lambda: twins().log_prob([[0, 1, 0]]),
    "row 1 has 2 in column 1, but its categories are 0 to 1": lambda: twins()([[0, 0], [0, 2]]),
    "has -1 in column 0": lambda: twins().log_prob([-1, 0]),
    "has 0.5 in column 0": lambda: twins().log_prob([0.5, 0]),
    "must be finite; NaN": lambda: Circuit(Gaussian(0)).log_prob([math.inf]),
    "must be numbers": lambda: twins().log_prob([["yes", "no"]]),
    "one length": lambda: twins().log_prob([[0, 1], [0]]),
    "sum to 1.1, not 1": lambda: Categorical(0, [0.5, 0.6]),
    "negative probability": lambda: Categorical(0, [1.5, -0.5]),
    "between 0 and 1": lambda: Bernoulli(0, 1.5),
    "std must be positive": lambda: Gaussian(0, 0, 0),
    "positive definite": lambda: MultivariateGaussian([0, 1], [0, 0], [[1, 2], [2, 1]]),
    "symmetric": lambda: MultivariateGaussian([0, 1], [0, 0], [[1, 0.5], [0, 1]]),
    "factor has the wrong shape": lambda: LowRankGaussian([0, 1], [0, 0], [[1.0]], [1, 1]),
    "column numbers": lambda: Bernoulli("age", 0.5),
    "2 inputs was given 3 weights": lambda: Sum([A, A], [1, 1, 1]),
    "weights must be finite": lambda: Sum([A, A], [1, NAN]),
    "one or more nodes": lambda: Product([]),
    "one width": lambda: Product([A, Bernoulli(1, [0.1, 0.2])]),
    "root must have one unit": lambda: Circuit(Outer([A, Bernoulli(1, [0.1, 0.2])])),
    "both discrete and continuous": lambda: Circuit(Sum([A, Gaussian(0)])),
    "that is smooth": lambda: Circuit(Sum([A, B])).log_prob([1, NAN]),
    "that is decomposable": lambda: Circuit(Product([A, A])).marginals([NAN]),
    "summing variables out": lambda: Circuit(Product([A, A])).evaluate([NAN]),
    "needs a deterministic circuit": lambda: twins().map([NAN, NAN]),
    "total is not positive": lambda: twins([0, 0]).log_prob([1, 1]),
    "row 0 has a negative value": lambda: Circuit(SIGNED).log_prob([1]),
    "negative weights": lambda: Circuit(SIGNED).sample(1),
    "EM needs weights": lambda: Circuit(SIGNED).fit([[0]]),
    "use `moments`": lambda: Circuit(Gaussian(0)).marginals(),
    "from 0 to 1": lambda: twins().marginals(variables=[2]),
    "use `soft`": lambda: twins().log_prob(Evidence([1, 1], noise=[1, 0])),
    "soft must have shape": lambda: twins().log_prob(Evidence(soft=[1, 2])),
    "at least 0": lambda: twins().log_prob(Evidence(soft={0: [-1, 1]})),
    "above its upper": lambda: twins().log_prob(Evidence(lower=[1, 1], upper=[0, 1])),
    r"have \[2, 3\] rows": lambda: twins().log_prob([[0, 0]] * 2, given=[[0, 0]] * 3),
    "no closed form": lambda: build("low rank")[0].log_prob(Evidence(lower=[0, 0, 0, 0])),
    "float32 or float64": lambda: twins().half().log_prob([1, 1]),
    "method must be": lambda: twins().fit([[0, 0]], method="sgd"),
    "no rows": lambda: twins().fit(np.zeros((0, 2))),
    "parameters; the limit": lambda: pc_core.quad_tree((1, 28, 28), latents=10_000),
    "parts; the limit": lambda: pc_core.poon_domingos((1, 64, 64), patch=1),
    "latents must be": lambda: pc_core.hclt([[0, 1]], latents=0),
    "column 1 is continuous": lambda: pc_core.chow_liu([[0, 0.5]]),
    "not category codes": lambda: pc_core.chow_liu([[0, -1]]),
    r"shape \[N, D\]": lambda: pc_core.hclt([0, 1]),
    "too many to draw": lambda: twins(count=200).draw(),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_name_their_cause(cause):
    with pytest.raises(ValueError, match=cause):
        MISTAKES[cause]()


def test_complete_rows_need_no_structure():
    value = Circuit(Sum([Product([A, A]), B], [2, 1])).evaluate([1, 0])
    assert value.log_abs.exp().item() == pytest.approx(2 * 0.25 + 0.5)


@pytest.mark.parametrize("variables", [2, 140, 153, 160, 400])
def test_scalar_nodes_on_both_sides_of_float64s_range(variables):
    rare, rarer = ([pc_core.Bernoulli(v, p) for v in range(variables)] for p in (0.01, 0.0099))
    root = pc_core.Sum([pc_core.Product(rare), pc_core.Outer(rarer)], [0.25, 0.75])
    circuit = pc_core.Circuit(root, dtype=torch.float64)
    rows = np.array([[np.nan] + [value] * (variables - 1) for value in (1, 0)])
    on = np.array([0.01, 0.0099])
    terms = np.log([0.25, 0.75]) + (variables - 1) * np.log([on, 1 - on])
    expected = np.logaddexp(*terms.T)
    np.testing.assert_allclose(circuit.log_prob(rows).detach(), expected, rtol=1e-9)
    posterior = np.exp(terms - expected[:, None]) @ on
    np.testing.assert_allclose(circuit.marginals(rows, [0])[:, 0, 1], posterior, rtol=1e-9)
