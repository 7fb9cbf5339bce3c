"""Structure checks, learned structures, files and pictures."""

import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc_core
from pc_core import Bernoulli, Circuit, Indicator, Product, Sum
from pc_core.circuits.nodes import in_order
from pc_core.structures import information
from tests import circuits
from tests.circuits import BUILDERS, build, random_rows


def split(tree):
    """A circuit that splits its variables as the nested lists do, with a sum above each product."""
    if isinstance(tree, int):
        return Bernoulli(tree, [0.2, 0.7])
    return Sum([Product([split(part) for part in tree])], [[0.5, 0.5], [0.1, 0.9]])


def circuit_of(*trees):
    return Circuit(Sum([split(tree) for tree in trees]))


def test_smooth_and_decomposable():
    a, b = Bernoulli(0, 0.5), Bernoulli(1, 0.5)
    for root, expected in [(Sum([a, b]), (False, True)), (Product([a, a, b]), (True, False))]:
        circuit = Circuit(root)
        assert (circuit.is_smooth, circuit.is_decomposable) == expected
    assert not Circuit(Product([a, a])).is_structured_decomposable


def test_structured_decomposable_and_compatible():
    pairs, swapped, crossed = [[0, 1], [2, 3]], [[3, 2], [1, 0]], [[0, 2], [1, 3]]
    assert circuit_of(pairs, swapped).is_structured_decomposable
    assert not circuit_of(pairs, crossed).is_structured_decomposable
    assert circuit_of(pairs).is_compatible(circuit_of(swapped))
    assert circuit_of(pairs).is_compatible(circuit_of([[0, 1], 2]))
    assert not circuit_of(pairs).is_compatible(circuit_of(crossed))
    assert not circuit_of([[0, 1], 2]).is_compatible(circuit_of([0, [1, 2]]))
    assert circuit_of([0, 1, 2, 3]).is_compatible(circuit_of(pairs, crossed))


@pytest.mark.parametrize(
    ("name", "structured", "deterministic"),
    [
        ("mixture", True, False),
        ("chow-liu", True, True),
        ("hclt", True, False),
        ("hmm", True, False),
        ("quad", True, False),
        ("rat", False, False),
        ("poon-domingos", False, False),
        ("decision tree", False, True),
    ],
)
def test_properties_of_each_structure(name, structured, deterministic):
    circuit = build(name)[0]
    assert circuit.is_smooth
    assert circuit.is_decomposable
    assert circuit.is_structured_decomposable == structured
    assert circuit.is_deterministic == deterministic


@given(st.lists(st.lists(st.integers(1, 7), min_size=2, max_size=2), min_size=2, max_size=4))
def test_determinism_of_boxes_equals_enumeration(boxes):
    branches = [
        Product([pc_core.Table(v, [mask >> c & 1 for c in range(3)]) for v, mask in enumerate(box)])
        for box in boxes
    ]
    points = np.array(list(itertools.product(range(3), repeat=2)))
    active = sum(circuits.density(branch, points) != 0 for branch in branches)
    assert Circuit(Sum(branches)).is_deterministic == (active.max() <= 1)


def test_determinism_follows_weights_and_nested_sums():
    either = Sum([Indicator(0, 0), Indicator(0, 1)])
    assert Circuit(Sum([either, Indicator(0, 2)])).is_deterministic
    assert not Circuit(Sum([either, Indicator(0, 1)])).is_deterministic
    assert Circuit(Sum([either, Indicator(0, 1)], [1, 0])).is_deterministic


def test_mutual_information_of_each_pair(monkeypatch):
    monkeypatch.setattr(information, "_BLOCK_ENTRIES", 32)
    categories = [2, 4, 3, 2, 5]
    rows = random_rows(0, categories, 80, missing=0.2)
    found = information.mutual_information(torch.tensor(rows), torch.tensor(categories))
    for i, j in itertools.permutations(range(5), 2):
        pairs = rows[:, [i, j]][~np.isnan(rows[:, [i, j]]).any(1)].astype(int)
        joint = np.zeros((5, 5))
        np.add.at(joint, tuple(pairs.T), 1 / len(pairs))
        apart = np.outer(joint.sum(1), joint.sum(0))[joint > 0]
        assert found[i, j] == pytest.approx(joint[joint > 0] @ np.log(joint[joint > 0] / apart))


@pytest.mark.parametrize("seed", range(4))
def test_chow_liu_is_the_likeliest_of_all_trees(seed):
    rows = Circuit(circuits.random_decision_tree(seed, [2, 3, 2, 3])).sample(300, seed=0).numpy()

    def entropy(*columns):
        shares = np.unique(rows[:, columns], axis=0, return_counts=True)[1] / len(rows)
        return -shares @ np.log(shares)

    best = max(
        -entropy(order[0])
        - sum(entropy(order[i], order[p]) - entropy(order[p]) for i, p in enumerate(parents, 1))
        for order in itertools.permutations(range(4))
        for parents in itertools.product([0], [0, 1], [0, 1, 2])
    )
    found = pc_core.chow_liu(rows, smoothing=0).log_prob(rows).mean().item()
    assert found == pytest.approx(best, abs=1e-5)


def test_hclt_joins_dependent_columns_of_any_type():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 500))
    rows = np.stack([a, b, (a * 3 + 6).round().clip(0, 12), b > 0], 1)
    circuit = pc_core.hclt(rows, 2)
    assert circuit.categories.tolist() == [0, 0, 13, 2]
    scopes = [
        {v for leaf in in_order(node) for v in leaf.variables} for node in in_order(circuit.root)
    ]
    assert {0, 2} in scopes or {1, 3} in scopes


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 5), (2, 3, 3), (1, 5, 2)])
def test_any_image_shape_gives_a_distribution(shape):
    rows = np.zeros((3, np.prod(shape)))
    for circuit in (
        pc_core.quad_tree(shape, 2, 3),
        pc_core.quad_tree(shape, 0, 3, arity=4, patch=2, covariance="full"),
        pc_core.poon_domingos(shape, 2, 3),
        pc_core.rat_spn(rows, 3),
        pc_core.hclt(rows, 3),
        pc_core.chow_liu(rows),
    ):
        assert (circuit.categories >= 0).sum() == np.prod(shape)
        assert circuit.evaluate(rows[0] * np.nan).log_abs.item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("name", BUILDERS)
def test_saving_and_loading(name, tmp_path):
    circuit = build(name, torch.float32 if "mixed" in name else torch.float64)[0]
    circuit.metadata = {"about": name}
    circuit.save(tmp_path)
    loaded = pc_core.load(tmp_path)
    rows = random_rows(0, circuit.categories.tolist(), 10, missing=0.3)
    torch.testing.assert_close(loaded.log_prob(rows), circuit.log_prob(rows))
    assert (loaded.shape, loaded.metadata) == (circuit.shape, circuit.metadata)
    assert loaded.summary() == circuit.summary()


def test_files_of_another_kind_or_broken(tmp_path):
    build("hclt")[0].save(tmp_path)
    with pytest.raises(ValueError, match="another kind"):
        pc_core.HMM.load(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "groups": config["groups"][1:]}))
    with pytest.raises(ValueError, match="usable circuit"):
        pc_core.load(tmp_path)


def test_summary_and_drawing(tmp_path):
    branches = [Product([Indicator(0, x), pc_core.Gaussian(1, x, 2)]) for x in (0, 1)]
    circuit = Circuit(Sum(branches, [0.6, 0.4]))
    assert "1 continuous, 1 with 2 categories" in circuit.summary()
    assert "deterministic" in circuit.summary()
    circuit.draw(tmp_path / "circuit.svg")
    elements = list(ElementTree.parse(tmp_path / "circuit.svg").getroot())
    assert sum(element.tag.endswith("line") for element in elements) == 6
    assert {"0.6", "0.4", "= 1", "N(1, 2²)"} <= {element.text for element in elements}
