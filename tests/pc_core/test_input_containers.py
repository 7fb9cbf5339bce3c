"""Masked arrays, data frames and column vectors as input."""

import numpy as np
import pandas as pd
import pytest
import torch

import pc_core
from pc_core import Bernoulli, Circuit, Evidence, Gaussian, Product

GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "height": GENERATOR.normal(170, 9, 60),
        "smoker": GENERATOR.random(60) < 0.3,
        "age": range(20, 80),
    }
)
BINARY_FRAME = pd.DataFrame(GENERATOR.random((60, 3)) < [0.1, 0.5, 0.8], columns=["a", "b", "c"])
HMM = pc_core.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.1, 0.9]])


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("container", [np.ma.array, list])
def test_masked_entries_are_missing(container, dtype):
    rows = np.ma.masked_equal(np.array([[20], [-9999], [30], [70]], dtype), -9999)
    circuit = pc_core.mixture(container(rows), 1)
    circuit.fit(container(rows), batch_size=None, tolerance=0)
    assert circuit.impute(container(rows))[:, 0].tolist() == pytest.approx([20, 40, 30, 70])


def test_masked_and_null_tokens_are_missing():
    expected = HMM.log_prob([0, -1, 1])
    masked = np.ma.array([0, 1, 1], mask=[False, True, False])
    for tokens in masked, [masked], [0, None, 1], pd.Series([0, None, 1], dtype="Int64"):
        assert torch.equal(HMM.log_prob(tokens), expected)


def test_nullable_columns_are_missing():
    frame = pd.DataFrame({"a": [True, None], "b": [None, 2]}).convert_dtypes()
    circuit = Circuit(Product([Bernoulli(0, 0.25), Gaussian(1, 2, 1)]))
    assert circuit(frame).exp().tolist() == pytest.approx([0.25, (2 * np.pi) ** -0.5])


@pytest.mark.parametrize("column", [pd.to_datetime(["2024-01-01", None]), ["x", "y"], [1j, 2]])
def test_a_column_that_is_not_real_is_refused_by_name(column):
    with pytest.raises(ValueError, match="column 'other' of the data must be numbers"):
        pc_core.hclt(pd.DataFrame({"size": [0.5, 1.5], "other": column}))


def fit_from_nodes(frame):
    circuit = Circuit(Product([Bernoulli(variable, 0.5) for variable in range(3)]))
    circuit.fit(frame, frame.iloc[:, ::-1], epochs=1)
    return circuit


MODELS = {
    "hclt": lambda frame: pc_core.hclt(frame, 2),
    "rat_spn": lambda frame: pc_core.rat_spn(frame, 2, repetitions=1),
    "learn_spn": pc_core.learn_spn,
    "cutset_network": pc_core.cutset_network,
    "dpp_mixture": pc_core.dpp_mixture,
    "nodes": fit_from_nodes,
    "bagging": lambda frame: pc_core.bagging(pc_core.chow_liu, frame, 2, valid=frame),
    "grow": lambda frame: pc_core.grow(pc_core.mixture(frame, 2)),
    "marginal": lambda frame: pc_core.marginal(pc_core.chow_liu(frame), [0, 1]),
    "squared": lambda frame: pc_core.Squared(pc_core.hclt(frame, 2)),
    "generating": lambda frame: pc_core.GeneratingCircuit(pc_core.chow_liu(frame)),
}


@pytest.mark.parametrize("name", MODELS)
def test_columns_are_matched_by_name_after_saving(name, tmp_path):
    model = MODELS[name](BINARY_FRAME)
    expected = model.log_prob(BINARY_FRAME.to_numpy())
    model.save(tmp_path)
    loaded = pc_core.load(tmp_path)
    assert loaded.column_names == ("a", "b", "c")
    torch.testing.assert_close(loaded.log_prob(BINARY_FRAME[["c", "a", "b"]]), expected)


def test_every_named_container_and_evidence_field_is_matched():
    circuit = pc_core.hclt(FRAME, 2)
    rows = FRAME.to_numpy(float)
    reordered = FRAME[["age", "height", "smoker"]]
    for container in reordered, reordered.to_records(index=False), pd.DataFrame(rows):
        torch.testing.assert_close(circuit(container), circuit(rows))
    torch.testing.assert_close(circuit(reordered.iloc[4]), circuit(rows[4]))
    torch.testing.assert_close(circuit([reordered.iloc[4]] * 2), circuit(rows[[4, 4]]))
    torch.testing.assert_close(circuit(Evidence(upper=reordered)), circuit(Evidence(upper=rows)))
    noise = pd.Series({"smoker": 0, "age": 1, "height": 5})
    torch.testing.assert_close(circuit(Evidence(rows, noise)), circuit(Evidence(rows, [5, 0, 1])))


def test_other_column_names_are_refused():
    with pytest.raises(ValueError, match=r"missing: \['age'\], unexpected: \['years'\]"):
        pc_core.hclt(FRAME, 2).log_prob(FRAME.rename(columns={"age": "years"}))


@pytest.mark.parametrize(
    "combine", [pc_core.multiply, pc_core.kl, lambda *circuits: pc_core.ensemble(circuits)]
)
def test_circuits_with_different_column_orders_are_not_combined(combine):
    with pytest.raises(ValueError, match="column 0 is 'a' in one and 'c' in another"):
        combine(pc_core.chow_liu(BINARY_FRAME), pc_core.chow_liu(BINARY_FRAME.iloc[:, ::-1]))


@pytest.mark.parametrize("container", [np.array, torch.tensor, pd.DataFrame])
@pytest.mark.parametrize("method", ["fit", "smooth", "viterbi"])
def test_an_hmm_refuses_a_column_vector(method, container):
    with pytest.raises(ValueError, match=r"pass one sequence with shape \[4\]"):
        getattr(HMM, method)(container([[0], [1], [1], [0]]))
