"""What can be checked of the GPU paths without a GPU."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pc_core
from gelato import Contains, Words
from gelato.guidance import emissions
from pc_core import graphs
from pc_core.circuits import cells
from pc_core.circuits.engine import Descent, Workspace
from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import SumLayer
from pc_core.circuits.leaves import CountedLayer
from pc_core.circuits.passes import Logs, Scaled
from pc_core.circuits.schedule import make_plan
from pc_core.circuits.stacks import by_layer, stacked_sums
from tests.circuits import BUILDERS, build, random_rows
from tests.fake_cuda import FakeCudaTensor, use_fake_cuda
from tests.gelato.toys import make_steered_model
from tests.hmms import random_hmm

META = torch.device("meta")
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton"), reason="needs Triton and no GPU"
)


def counting(counts):
    return lambda leaf, *arguments: leaf.count(*arguments, counts[leaf])


def new_counts(layers):
    return {x: x.new_counts() for x in layers if isinstance(x, SumLayer | CountedLayer)}


@pytest.mark.parametrize("arithmetic", [Scaled, Logs])
@pytest.mark.parametrize("name", BUILDERS)
@torch.no_grad()
def test_passes_stay_on_their_device_and_never_wait(name, arithmetic):
    """A meta tensor refuses to be read, or to be mixed with one on the CPU."""
    circuit, _, categories = build(name)
    layers = copy.deepcopy(circuit).to(META)._layers
    if "covariance" in name or "rank" in name:
        assert not all(layer.capturable for layer in layers)  # they group the rows by their gaps
        return
    batch = Batch(torch.tensor(random_rows(0, categories, 30), device=META))
    plans = [make_plan(layers, 2**20, reuse, META) for reuse in (False, True)]
    done = arithmetic(layers, plans[0], batch, torch.float64, Workspace(META), 0.0)
    logs, counts = done.up(), new_counts(layers)
    done.down(plans[1], logs, counting(counts), counts)
    assert (logs.device, logs.shape) == (META, (30,))


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    with use_fake_cuda():
        far = torch.arange(3, device=META) + 1
        assert far.tolist() == [1, 2, 3]
        for mistake in far.numpy, lambda: far + torch.ones(3), lambda: torch.ones(4)[far]:
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


def steering(size):
    lm = make_steered_model(META)
    return lambda: lm.generate(Contains("cat") & Words(3), max_new_tokens=4, num_beams=size)


def hmm_fitting(size):
    hmm = random_hmm(0, 3, 5, sparse=False).to(META)
    return lambda: hmm.fit(torch.ones(size, size), epochs=1)


def circuit_queries(size):
    rows = torch.tensor(random_rows(0, [2] * 2, 8 * size)).repeat(1, size).cumsum(1) % 2
    circuit = pc_core.hclt(rows, 2).to(META)
    circuit(rows)
    return lambda: (circuit.marginals(rows), circuit(rows))


@pytest.mark.parametrize("prepare", [steering, hmm_fitting, circuit_queries])
def test_round_trips_do_not_grow_with_rows_positions_or_layers(prepare):
    counts = []
    with use_fake_cuda():
        for size in 4, 32:
            work, before = prepare(size), FakeCudaTensor.round_trips
            work()
            counts.append(FakeCudaTensor.round_trips - before)
    assert 0 < counts[1] <= counts[0] + 4, counts


def test_stacked_layers_share_their_weights_and_counts():
    rows = random_rows(0, [2] * 9, 200).cumsum(1) % 3
    circuit = pc_core.hclt(rows, 3)
    before = circuit.log_prob(rows)
    stacks = stacked_sums(circuit._layers)
    whole, group = max(stacks.items(), key=lambda item: len(item[1]))
    assert len(group) > 1
    assert torch.equal(circuit.log_prob(rows), before)
    counts = {whole: whole.new_counts()}
    by_layer(stacks, counts)[group[-1]]["weights"].fill_(7)
    whole.weights.data.copy_(counts[whole]["weights"])
    assert [layer.weights.unique().tolist() for layer in group[-2:]] == [[0], [7]]


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and no Python."""

    replays = 0

    def __init__(self, work, *inputs):
        super().__init__()
        self.operations, self.fresh = [], True
        with torch.inference_mode(False), torch.no_grad():
            self.inputs = [x.clone() for x in inputs]
            with self:
                self.result = work(*self.inputs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        assert func is not torch.ops.aten.lift_fresh.default or not out.ndim, "a copy from the host"
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, out))
        return out

    def __call__(self, *inputs):
        if not self.fresh:
            RecordedGraph.replays += 1
            for own, given in zip(self.inputs, inputs, strict=True):
                own.copy_(given)
            for func, args, kwargs, out in self.operations:
                for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs))):  # noqa: B905
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)
        self.fresh = False
        return self.result


def assert_replay_matches_eager(monkeypatch, work):
    expected = work()
    monkeypatch.setattr(graphs, "_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(graphs, "Graph", RecordedGraph)
    monkeypatch.setattr(RecordedGraph, "replays", 0)
    assert work() == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert RecordedGraph.replays


@pytest.mark.parametrize("method", ["em", "adam"])
@pytest.mark.parametrize("kind", ["hclt", "mixed", "scalar"])
def test_replayed_circuits_give_the_plain_results(kind, method, monkeypatch):
    rows = torch.tensor(random_rows(0, [2] * 6, 210)).cumsum(1) % 3
    if kind == "mixed":
        rows[:, 0] += torch.linspace(0, 1, 210)

    def work():
        circuit = (pc_core.learn_spn(rows) if kind == "scalar" else pc_core.hclt(rows, 3)).double()
        found = circuit.fit(rows, rows[:50], method=method, epochs=4, batch_size=40, patience=9)
        optimiser = torch.optim.SGD(circuit.parameters(), 1e-3)
        for part in rows.split(30):
            (loss := -circuit(part).mean()).backward()
            optimiser.step()
            found.append(loss.item())
        return found + copy.deepcopy(circuit)(rows).tolist()

    assert_replay_matches_eager(monkeypatch, work)


def test_replayed_hmm_fitting_gives_the_plain_results(monkeypatch):
    data = random_hmm(0, 3, 40, False).sample(100, 6, seed=0)
    assert_replay_matches_eager(
        monkeypatch, lambda: random_hmm(1, 3, 40, False).fit(data, epochs=4, batch_size=20)
    )


TREES = {
    "hclt": lambda rows: pc_core.hclt(rows, 5),
    "hclt, wide": lambda rows: pc_core.hclt(rows, 136, categories=70),
    "quad tree": lambda rows: pc_core.quad_tree((1, 2, 3), 4, 16, arity=4),
}


def assert_cells_match_the_engine(name, device, tolerance):
    rows = torch.tensor(random_rows(0, [4] * 6, 70)).cumsum(1) % 4
    exact = TREES[name](rows).double()
    circuit = pc_core.Circuit(exact.root).to(device)
    rows[::3, 1] = torch.nan
    expected = new_counts(exact._layers)
    descent = Descent(lambda *_: counting(expected), 0.5, expected)
    total = exact._current().engine.run(Batch(rows), descent).sum()
    circuit._current()
    stacks = stacked_sums(circuit._layers)
    fused = cells.Cells.of(stacks)
    for _ in range(4 if device == "cuda" else 1):  # the last ones are replayed
        counts = new_counts(stacks)
        with torch.no_grad():
            found = fused.expect(Batch(rows.to(device)), 0.5, counts)
        assert float(found) == pytest.approx(float(total), rel=tolerance)
        views = by_layer(stacks, counts)
        for ours, theirs in zip(circuit._layers, exact._layers, strict=True):
            for key, wanted in expected.get(theirs, {}).items():
                error = (views[ours][key].cpu() - wanted).norm() / wanted.norm()
                assert error < tolerance


@interpreted
@pytest.mark.parametrize("name", TREES)
def test_cell_kernels_in_tritons_interpreter(name, monkeypatch):
    monkeypatch.setattr(cells, "_ROUNDED", torch.float32)  # the interpreter has no bfloat16
    assert_cells_match_the_engine(name, "cpu", 1e-5)


def assert_sparse_and_dense_kernels_match_float64(device, tolerance):
    from pc_core.kernels.sparse import sum_rows

    random = torch.Generator().manual_seed(0)
    table, weights = torch.rand(300, 130, generator=random), torch.rand(90, generator=random)
    rows, offsets = torch.randint(300, (90,), generator=random), torch.tensor([0, 0, 3, 80, 90])
    for own in weights.to(device), None:
        found = sum_rows(table.to(device), rows.to(device), offsets.to(device), own).cpu()
        terms = table[rows].double() * (1 if own is None else weights[:, None])
        expected = torch.stack([run.sum(0) for run in terms.tensor_split(offsets[1:-1])])
        torch.testing.assert_close(found, expected.float())
    token_classes = torch.randint(4, (300,), generator=random).clamp(min=1) % 3 * 2
    token_classes[:3] = 1  # a small class
    for row_count in 3, 70:
        beliefs = torch.rand(row_count, 130, generator=random)
        weighted = torch.rand(row_count, 4, 130, generator=random)
        class_edges = torch.randint(4, (row_count, 6), generator=random)
        kernel = emissions.TensorCoreEmissions(table.to(device).T, token_classes.to(device), 6)
        actual = kernel.compute_sums(*(x.to(device) for x in (beliefs, weighted, class_edges)))
        by_token = weighted.take_along_dim(class_edges[:, token_classes, None], 1).double()
        expected = (by_token * table).sum(2).T, table.double() @ beliefs.double().T
        options = {"check_device": False, "check_dtype": False, "rtol": tolerance, "atol": 0}
        torch.testing.assert_close(actual, expected, **options)


@interpreted
def test_sparse_and_dense_kernels_in_tritons_interpreter():
    assert_sparse_and_dense_kernels_match_float64("cpu", 1e-5)


def test_only_trees_of_cells_are_fused():
    def fused(root):
        return cells.Cells.of(stacked_sums(pc_core.Circuit(root)._layers)) is not None

    def cell(variable, *children, width=2):
        leaf = pc_core.Bernoulli(variable, [0.2, 0.7])
        return pc_core.Sum([pc_core.Product([leaf, *children])], torch.ones(width, 2))

    shared = cell(0)
    assert fused(cell(2, cell(1, shared), width=1))
    assert not fused(cell(2, cell(1, shared), shared, width=1))
    assert not fused(pc_core.Sum([cell(1, shared), cell(1, cell(0))]))
    assert not fused(cell(1, pc_core.Gaussian(0, [0, 1], 1), cell(2), width=1))
