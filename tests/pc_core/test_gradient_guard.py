"""A gradient that is not implemented raises, also as one term of a larger loss."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import pc_core
from pc_core import Bernoulli, Circuit, Evidence, Gaussian, Product, Sum, Table

NAN = float("nan")


def build_mixture():
    return Circuit(Sum([Product([Bernoulli(0, [0.9, 0.2]), Gaussian(1, [0, 1], 1)])]))


def build_generating_circuit():
    z0, z1 = Table(0, [0, 1]), Table(1, [0, 1])
    overlapping = Product([Sum([z0, z1], [1, 1]), Table(0, [1, 0])])
    return pc_core.GeneratingCircuit(overlapping)


EVIDENCE = {
    "soft": lambda w: Evidence(soft={0: w}),
    "dense soft": lambda w: Evidence(soft=w.expand(2, 2)),
    "noise": lambda w: Evidence([NAN, 0.5], noise=w * torch.tensor([0, 1])),
    "lower": lambda w: Evidence(lower=w),
    "upper": lambda w: Evidence(upper=w),
}
QUERIES = {
    "log_prob": lambda x: build_mixture().log_prob(x),
    "frozen": lambda x: build_mixture().requires_grad_(False).log_prob(x),
    "given": lambda x: build_mixture().log_prob([NAN, NAN], given=x),
    "evaluate": lambda x: build_mixture().evaluate(x).log_abs,
    "marginals": lambda x: build_mixture().marginals(x),
    "moments": lambda x: build_mixture().moments(x).variance,
    "impute": lambda x: build_mixture().impute(x),
    "map": lambda x: build_mixture().map(x, approximate=True),
    "sample": lambda x: build_mixture().sample(2, x),
    "squared": lambda x: pc_core.Squared(build_mixture()).log_prob(x),
    "counts": lambda x: pc_core.count_probabilities(build_mixture(), [0], given=x),
}


@pytest.mark.parametrize("query", QUERIES)
def test_gradients_for_evidence_raise(query):
    for build_evidence in EVIDENCE.values():
        with pytest.raises(NotImplementedError, match="gradient of"):
            jacobian(lambda w: QUERIES[query](build_evidence(w)), torch.tensor([0.2, 0.8]))  # noqa: B023


@pytest.mark.parametrize(
    "query",
    [
        lambda x: build_mixture().marginals(x),
        lambda x: build_mixture().moments(x).mean,
        lambda x: pc_core.Squared(build_mixture()).log_prob(x * torch.tensor([NAN, 1])),
        lambda x: pc_core.Squared(build_mixture()).sample(1, x),
        lambda x: pc_core.DPP(np.eye(2)).log_prob(x),
        lambda x: build_generating_circuit().log_prob(x),
        lambda x: build_generating_circuit().polynomial(x),
        lambda x: Circuit(Sum([pc_core.Polynomial(1, [0, 1]), Gaussian(1)])).evaluate(x).log_abs,
    ],
)
def test_gradients_for_values_raise(query):
    with pytest.raises(NotImplementedError, match="gradient"):
        jacobian(query, torch.tensor([1.0, 0.0]))


@pytest.mark.parametrize(
    ("build", "query"),
    [
        (build_mixture, lambda model: model.marginals()),
        (build_mixture, lambda model: model.moments().mean),
        (build_mixture, lambda model: model.impute([1, NAN])),
        (build_mixture, lambda model: model.log_prob(Evidence(soft=model.marginals()))),
        (build_mixture, lambda model: pc_core.count_probabilities(model, [0])),
        (lambda: pc_core.Squared(build_mixture()), lambda model: model.log_prob([1, NAN])),
        (build_generating_circuit, lambda model: model.log_prob([1, 0])),
        (lambda: pc_core.DPP(np.eye(2)), lambda model: model.kernel),
    ],
)
def test_gradients_for_parameters_raise_in_a_larger_loss(build, query):
    model = build()
    term = torch.stack([query(model)[0].exp()]).sum()
    penalty = next(model.parameters()).square().sum()
    for loss in term + penalty, penalty.clone().add_(term), torch.stack([penalty, term]).sum():
        with pytest.raises(NotImplementedError, match="gradient of"):
            loss.backward(retain_graph=True)
    (term.detach() + penalty).backward()


@pytest.mark.parametrize(
    "wrap",
    [lambda circuit: circuit, pc_core.Squared, pc_core.flow_circuit],
    ids=["plain", "squared", "flow"],
)
def test_second_derivatives_raise(wrap):
    model = wrap(Circuit(Gaussian(0)))
    with pytest.raises(NotImplementedError, match="second derivative"):
        hessian(lambda x: model(x).sum(), torch.tensor([0.5]))


def test_first_derivatives_stay_available_beside_a_guard():
    circuit = Circuit(Product([Bernoulli(0, 0.9), Gaussian(1)]))
    row = torch.tensor([NAN, 0.5], requires_grad=True)
    soft = torch.tensor([0.2, 0.8], requires_grad=True)
    (gradient,) = torch.autograd.grad(
        circuit(Evidence(row, soft={0: soft})), row, create_graph=True
    )
    assert gradient.tolist() == pytest.approx([0, -0.5])


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        build_mixture().marginals(forward_ad.make_dual(torch.tensor([NAN, 0.5]), torch.ones(2)))


def test_a_determinantal_leaf_adds_no_gradient_for_its_discrete_values():
    circuit = Circuit(Product([pc_core.Determinantal([0], [[2.0]]), Gaussian(1)]))
    assert jacobian(circuit, torch.tensor([1, 0.5]))[0].tolist() == pytest.approx([0, -0.5])


def test_an_impossible_row_has_no_gradient():
    with pytest.raises(ValueError, match="row 1 has probability 0"):
        Circuit(Bernoulli(0, 1)).log_prob([[1], [0]]).sum().backward()


def test_a_zero_weight_of_a_squared_circuit_stays_zero():
    squared = pc_core.Squared(Circuit(Sum([Gaussian(0, [0, 1], 1)], [1, 0])))
    squared.fit([[0.5], [1.5]], epochs=2)
    assert squared.base.root.arrays["weights"][0, 1] == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda w: pc_core.Categorical(0, w),
        lambda w: Sum([Gaussian(0, [0, 1])], w),
        lambda w: pc_core.HMM(w, torch.eye(2), torch.eye(2)),
        lambda w: pc_core.HMM(
            [1.0], [[1.0]], pc_core.SparseRankOne(*torch.zeros(3, 0), torch.ones(1), w)
        ),
    ],
)
def test_constructors_refuse_parameters_that_require_grad(build):
    with pytest.raises(ValueError, match="requires grad"):
        build(torch.tensor([0.2, 0.8], requires_grad=True))


def test_an_hmm_refuses_tokens_that_require_grad():
    with pytest.raises(ValueError, match="tokens requires grad"):
        pc_core.HMM.random(2, 2).log_prob(torch.ones(3, requires_grad=True))


def test_guarded_results_behave_as_plain_tensors():
    marginals = Circuit(Bernoulli(0, 0.75)).marginals()[0, 0]
    expected = torch.tensor([0.25, 0.75])
    buffer = io.BytesIO()
    torch.save(marginals, buffer)
    buffer.seek(0)
    copies = [torch.load(buffer), copy.deepcopy(marginals), torch.nn.Parameter(marginals).data]
    for actual in [marginals.cpu().numpy(), np.asarray(marginals), *copies]:
        np.testing.assert_array_equal(actual, expected)
    assert (repr(marginals), f"{marginals.max(0).values:.2f}") == (repr(expected), "0.75")
    leaf = marginals.clone().requires_grad_()
    leaf.square().sum().backward()
    assert leaf.grad.tolist() == [0.5, 1.5]
