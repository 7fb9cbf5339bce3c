import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pc_core
from pc_core import Circuit, Evidence
from pc_core.circuits import engine
from tests import circuits
from tests.circuits import BUILDERS, MULTIVARIATE, build, random_rows, total, under

every_structure = pytest.mark.parametrize("name", BUILDERS)


def close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(actual.detach(), expected, rtol=tolerance, atol=tolerance)


def possible_rows(circuit, count, seed=0):
    rows = circuit.sample(count, seed=seed).double().numpy()
    rows[np.random.default_rng(seed).random(rows.shape) < 0.5] = np.nan
    return rows


def random_evidence(circuit, count, bounds=True):
    random, categories = np.random.default_rng(1), circuit.categories.numpy()
    rows = possible_rows(circuit, count)
    parts = {
        "soft": random.uniform(0.1, 3, (*rows.shape, categories.max())),
        "noise": random.uniform(0.5, 1, rows.shape)
        * (categories == 0)
        * (random.random(rows.shape) < 0.6),
    }
    if bounds:
        centre = np.where(np.isnan(rows), 0, rows)
        for side, sign in ("lower", -1), ("upper", 1):
            bound = centre + sign * random.uniform(0.2, 1.8, rows.shape)
            parts[side] = np.where(random.random(rows.shape) < 0.5, bound, np.nan)
    return rows, parts


def check_against_enumeration(circuit, root, rows, parts, tolerance=1e-7):
    categories = circuit.categories.tolist()
    evidence = Evidence(rows, **parts) if parts else rows
    log_probs, marginals = circuit.log_prob(evidence), circuit.marginals(evidence)
    moments, imputed = circuit.moments(evidence), circuit.impute(evidence)
    partition = total(root, categories)
    for i, row in enumerate(rows):
        points, mass = under(root, categories, row, **{name: p[i] for name, p in parts.items()})
        close(log_probs[i], np.log(mass.sum() / partition), tolerance)
        mass = mass / mass.sum()
        mean = mass @ points
        close(moments.mean[i], mean, tolerance)
        close(moments.variance[i], mass @ (points - mean) ** 2, tolerance)
        for v, count in enumerate(categories):
            expected = [mass[points[:, v] == c].sum() * (c < count) for c in range(max(categories))]
            close(marginals[i, v], expected, tolerance)
            if count:
                assert expected[int(imputed[i, v])] >= max(expected) - tolerance
            else:
                close(imputed[i, v], mean[v], tolerance)


@every_structure
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-5)])
def test_missing_values(name, dtype, tolerance):
    circuit, root, _ = build(name, dtype)
    rows = np.vstack([possible_rows(circuit, 5), circuit.sample(1, seed=0)])
    check_against_enumeration(circuit, root, rows, {}, tolerance)


@every_structure
def test_soft_evidence_noise_and_intervals(name):
    circuit, root, _ = build(name)
    check_against_enumeration(circuit, root, *random_evidence(circuit, 5, name not in MULTIVARIATE))


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.lists(st.integers(1, 3), min_size=1, max_size=6),
    st.integers(1, 3),
    st.sampled_from([2, 32, 2**18]),
)
def test_hand_built_nodes_under_any_schedule(seed, categories, width, step_entries):
    root = circuits.random_dag(seed, categories, width, zeros=seed % 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(engine._STEP_ENTRIES, True, step_entries)
        patch.setitem(engine._PASS_ENTRIES, True, 1)
        patch.setattr(engine, "_LEAST_ROWS", 4)
        circuit = Circuit(root, dtype=torch.float64)
        check_against_enumeration(circuit, root, possible_rows(circuit, 6), {})


@every_structure
def test_conditional(name):
    circuit, root, categories = build(name)
    whole = circuit.sample(4, seed=0).numpy()
    roles = np.random.default_rng(0).integers(0, 4, whole.shape)
    query, given_, both = (np.where(m, whole, np.nan) for m in (roles & 1, roles & 2, roles))
    expected = [
        under(root, categories, b)[1].sum() / under(root, categories, g)[1].sum()
        for b, g in zip(both, given_, strict=True)
    ]
    close(circuit.log_prob(query, given=given_), np.log(expected))


def test_conditional_between_intervals():
    circuit, root, categories = build("vector dag, mixed")
    nan = np.nan
    query = Evidence(lower=[-0.5, 1, nan, nan], upper=[2, nan, nan, nan])
    given_ = Evidence([nan, nan, 0.3, nan], noise=0.5, upper=[1, 1, nan, nan])
    shared = {"row": np.array(given_.values), "noise": [0, 0, 0.5, 0], "upper": given_.upper}
    top = under(root, categories, lower=query.lower, **shared)[1].sum()
    close(
        circuit.log_prob(query, given_), [np.log(top / under(root, categories, **shared)[1].sum())]
    )
    assert circuit.log_prob([nan, 0, nan, nan], given=[nan, 1, nan, nan]).isneginf()
    assert circuit.log_prob(Evidence(lower=[3, nan, nan, nan]), given_).isneginf()


@every_structure
def test_samples_follow_the_posterior(name):
    circuit, root, categories = build(name, torch.float32)
    rows, parts = random_evidence(circuit, 2, name not in MULTIVARIATE)
    count = 6000
    drawn = [*circuit.sample(count, Evidence(rows, **parts), seed=0), circuit.sample(count, seed=1)]
    cases = [{"row": rows[i], **{key: p[i] for key, p in parts.items()}} for i in range(2)]
    for samples, case in zip(drawn, [*cases, {"row": rows[0] * np.nan}], strict=True):
        points, mass = under(root, categories, **case)

        def features(x):
            x = np.hstack([x, np.ones((len(x), 1))])
            return np.einsum("ni,nj->nij", x, x).reshape(len(x), -1)

        mean = mass @ features(points) / mass.sum()
        spread = np.sqrt(mass @ (features(points) - mean) ** 2 / mass.sum() / count)
        assert (abs(features(samples.double().numpy()).mean(0) - mean) <= 5 * spread + 1e-5).all()
        assert circuit.log_prob(samples).isfinite().all()


def test_samples_have_the_whole_joint_distribution():
    circuit, root, categories = build("dag with zeros")
    points, mass = under(root, categories, np.full(6, np.nan))
    samples = circuit.sample(40_000, seed=0).numpy()
    counts = np.array([(samples == point).all(1).sum() for point in points])
    expected = mass / mass.sum() * len(samples)
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0)).all()


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    circuit = build("hclt, mixed")[0]
    assert torch.equal(circuit.sample(9, seed=3), circuit.sample(9, seed=3))
    assert not torch.equal(circuit.sample(9), circuit.sample(9))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["decision tree", "decision tree, mixed", "chow-liu"])
@pytest.mark.parametrize("plain", [True, False])
def test_map_is_the_best_point(name, plain):
    circuit, root, categories = build(name)
    rows, parts = random_evidence(circuit, 8)
    parts = {} if plain else parts
    found = circuit.map(Evidence(rows, **parts)).numpy()
    for i, row in enumerate(rows):
        own = {key: part[i] for key, part in parts.items()}
        points = np.vstack([under(root, categories, row, **own)[0], found[i]])
        value = circuits.density(root, points)[:, 0]
        for v, count in enumerate(categories):
            if own and count:
                value *= own["soft"][v, points[:, v].astype(int)]
            if own:
                value *= ~(points[:, v] < own["lower"][v]) & ~(points[:, v] > own["upper"][v])
            if own and own["noise"][v] and not np.isnan(row[v]):
                value *= np.exp(-(((points[:, v] - row[v]) / own["noise"][v]) ** 2) / 2)
            elif not np.isnan(row[v]):
                assert found[i, v] == row[v]
        assert value[-1] >= value.max() * (1 - 1e-9)


def test_max_product_is_the_best_tokens_and_path_of_an_hmm():
    hmm = pc_core.HMM.random(3, 3, seed=1).to(dtype=torch.float64)
    circuit = hmm.to_circuit(4)
    row = np.array([np.nan, 2, np.nan, np.nan])
    points = under(circuit.root, [3] * 4, row)[0]
    with pytest.raises(ValueError, match="deterministic"):
        circuit.map(row)
    close(circuit.map(row, approximate=True)[0], points[hmm.viterbi(points).log_prob.argmax()])


@pytest.mark.parametrize("name", MULTIVARIATE)
def test_max_product_of_correlated_leaves_is_the_highest_component_peak(name):
    circuit, root, categories = build(name)
    for row in [0.4, 1, np.nan, 0], [np.nan, 2, -1.5, 1]:
        points = under(root, categories, np.array(row), nodes=1500)[0]
        terms = circuits.density(root.children[0], points) * root.arrays["weights"]
        close(circuit.map(row, approximate=True)[0], points[terms.max(1).argmax()], 0.02)


@pytest.mark.parametrize("name", MULTIVARIATE)
def test_rows_with_one_pattern_of_gaps_share_their_work(name):
    circuit, root, categories = build(name)
    rows = random_rows(0, categories, 4) * [np.nan, 1, 1, 1]
    check_against_enumeration(circuit, root, rows, {"noise": np.tile([0, 0, 0.5, 0], (4, 1))})


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("seed", range(6))
def test_signed_weights(seed, width):
    root = circuits.random_dag(seed, circuits.DISCRETE, width, signed=True)
    rows = random_rows(seed, circuits.DISCRETE, 20, missing=0.2)
    found = Circuit(root, dtype=torch.float64).evaluate(rows)
    expected = np.array([under(root, circuits.DISCRETE, row)[1].sum() for row in rows])
    close(found.sign, np.sign(expected))
    close(found.log_abs, np.log(abs(expected)))


@pytest.mark.parametrize("sparse", [False, True])
def test_an_hmm_agrees_with_its_circuit(sparse):
    hmm = pc_core.HMM.random(5, 7, seed=0)
    hmm = hmm.prune(8, 10) if sparse else hmm
    rows = random_rows(0, [7] * 30, 20, missing=0.3)
    close(hmm.to_circuit(30).log_prob(rows), hmm.log_prob(rows), 1e-5)
