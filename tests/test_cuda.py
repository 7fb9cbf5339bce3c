"""Each path on a GPU, and on a pretend one, against the CPU in float64. Needs no network."""

import copy
from contextlib import nullcontext

import pytest
import torch

import gelato
import pc_core
import tiramisu
from gelato.constraints import All
from gelato.guidance.batch_state import BatchState, RowSpec
from gelato.integrations.transformers.lora import Adapter
from tests.circuits import BUILDERS, build, random_rows
from tests.fake_cuda import use_fake_cuda
from tests.gelato import oracle
from tests.gelato.test_device_steps import list_mixed_constraints
from tests.gelato.test_generate import compute_model_log_prob
from tests.gelato.toys import make_byte_level_tokenizer, make_steered_model, make_tiny_model
from tests.hmms import random_hmm
from tests.pc_core.test_grid import KINDS, evidence, twins
from tests.test_gpu_readiness import (
    TREES,
    assert_cells_match_the_engine,
    assert_sparse_and_dense_kernels_match_float64,
)
from tiramisu.guide import BUNDLED, Guide, Posteriors
from tiramisu.known import Known


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda), "meta"])
def far(request):
    with use_fake_cuda() if request.param == "meta" else nullcontext():
        yield request.param


@pytest.mark.parametrize("sparse", [False, True])
def test_hmm(far, sparse):
    cpu = random_hmm(0, 8, 20, sparse)
    gpu = cpu.to(far, torch.float32)
    data = gpu.sample(16, 30, seed=0).cpu()
    for query in "log_prob", "filter", "smooth":
        actual, expected = (getattr(hmm, query)(data) for hmm in (gpu, cpu))
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=1e-4)
    assert gpu.viterbi(data).log_prob.tolist() == pytest.approx(
        cpu.viterbi(data).log_prob, rel=1e-4
    )
    actual, expected = (hmm.fit(data, epochs=6, exact=True) for hmm in (gpu, cpu))
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
def test_circuit(far, name):
    if far == "meta" and "zeros" in name:
        pytest.skip("its hundreds of layers are slow there")
    cpu, _, categories = build(name)
    gpu = pc_core.Circuit(cpu.root).to(far)
    rows = random_rows(0, categories, 300, missing=0.3)
    rows = rows[cpu.log_prob(rows).isfinite().numpy()]
    evidence = pc_core.Evidence(
        rows, noise=0.3, soft=1 + torch.eye(len(categories), max(categories))
    )
    for query in (
        lambda circuit: circuit.log_prob(rows),
        lambda circuit: circuit.log_prob(evidence),
        lambda circuit: torch.stack(circuit.moments(evidence)),
        lambda circuit: circuit.log_prob(circuit.map(rows, approximate=True)),
    ):
        torch.testing.assert_close(query(gpu).cpu().double(), query(cpu), rtol=1e-3, atol=1e-4)
    drawn = gpu.sample(50_000, seed=0).double().mean(0).cpu()
    torch.testing.assert_close(drawn, cpu.moments().mean[0], rtol=0, atol=0.05)
    for method in "em", "adam":
        options = {"method": method, "epochs": 3, "batch_size": None, "progress": False}
        assert gpu.fit(rows, **options) == pytest.approx(cpu.fit(rows, **options), rel=1e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("name", BUILDERS)
def test_replayed_passes_follow_their_rows_and_parameters(name):
    cpu, _, categories = build(name)
    gpu = pc_core.Circuit(cpu.root).to("cuda")
    rows = cpu.sample(200, seed=0)
    for method in "em", "adam":
        options = {"method": method, "epochs": 5, "batch_size": None, "patience": 9}
        assert gpu.fit(rows, **options) == pytest.approx(cpu.fit(rows, **options), rel=1e-2)
    cpu = pc_core.Circuit(gpu.root, dtype=torch.float64)
    for seed in range(6):
        given = random_rows(seed, categories, 40, missing=0.3)
        actual, expected = (copy.deepcopy(gpu) if seed == 5 else gpu)(given), cpu(given)
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-3, atol=1e-3)
        for circuit in cpu, gpu:
            with torch.no_grad():
                list(circuit.parameters())[-1].sqrt_()


@pytest.mark.cuda
@pytest.mark.parametrize("name", TREES)
def test_cell_kernels(name):
    assert_cells_match_the_engine(name, "cuda", 1e-2)


@pytest.mark.cuda
def test_sparse_and_dense_kernels():
    assert_sparse_and_dense_kernels_match_float64("cuda", 3e-3)


@pytest.mark.cuda
def test_fitting_cells_is_repeatable_and_as_good_as_on_the_cpu(monkeypatch):
    monkeypatch.setenv("PCSTEER_KERNELS", "1")
    rows = torch.tensor(random_rows(0, [2] * 30, 3000)).cumsum(1) % 5
    actual, again, expected = (
        pc_core.hclt(rows, 8).to(device).fit(rows[:2500], rows[2500:], epochs=8)
        for device in ("cuda", "cuda", "cpu")
    )
    assert actual == pytest.approx(again, rel=1e-4)
    assert max(actual) == pytest.approx(max(expected), rel=2e-2)


def test_operations_measures_and_events(far):
    def answers(device):
        p, q = (pc_core.chow_liu(rows.to(device), smoothing=s) for s in (1, 50))
        return [
            pc_core.kl(p, q),
            pc_core.cauchy_schwarz(p, q),
            pc_core.mutual_information(p, [0], [1, 2]),
            pc_core.moment(p, {0: 2, 1: 1}),
            pc_core.multiply(p, q).log_prob(rows).mean().item(),
            pc_core.cnf_probability(p, [{0: 1, 1: 0}, {3: 1}]),
            pc_core.at_least(p, 1, [1, 3]),
            pc_core.marginal_map(p, [0, 1]).log_prob,
        ]

    rows = torch.tensor(random_rows(0, [3, 2], 500)).repeat(1, 2)
    assert answers(far) == pytest.approx(answers("cpu"), rel=1e-4, abs=1e-5)


LEARNERS = {
    "LearnSPN": pc_core.learn_spn,
    "cutsets": lambda rows: pc_core.cutset_network(rows, min_rows=50),
    "bagging": lambda rows: pc_core.bagging(pc_core.chow_liu, rows, 2, valid=rows),
    "pruned": lambda rows: pc_core.prune(pc_core.hclt(rows, 6), rows, units=0.3),
    "grown": lambda rows: pc_core.grow(pc_core.hclt(rows, 3)),
    "DPPs": pc_core.dpp_mixture,
    "squared": lambda rows: pc_core.Squared(pc_core.hclt(rows, 3)),
    "flows": lambda rows: pc_core.flow_circuit(pc_core.hclt(rows, 3, categories=0)),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_learners_and_other_kinds_of_circuit(far, name):
    rows = torch.tensor(random_rows(0, [2] * 5, 300)).float().cumsum(1) % 2
    rows[:, 4] = rows[:, 0]
    gpu, cpu = LEARNERS[name](rows.to(far)), LEARNERS[name](rows).double()
    assert (actual := gpu.log_prob(rows)).device.type == far
    assert actual.tolist() == pytest.approx(cpu.log_prob(rows).tolist(), abs=1e-3)
    options = {"epochs": 2, "batch_size": None, "progress": False}
    assert gpu.fit(rows, **options) == pytest.approx(cpu.fit(rows, **options), rel=1e-2)
    assert gpu.log_prob(gpu.sample(20, seed=0)).isfinite().all()


@pytest.mark.cuda
def test_cuda_is_the_default(tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    rows = random_rows(0, [3, 2], 50)
    pc_core.hclt(torch.tensor(rows), 2).save(tmp_path)
    circuits = [
        pc_core.hclt(rows, 2),
        pc_core.bagging(pc_core.learn_spn, rows, 2),
        pc_core.quad_tree((1, 2), 3, 2),
        pc_core.quad_tree((1, 2), 0, 2),
        pc_core.load(tmp_path),
    ]
    assert [circuit.log_prob(rows).is_cuda for circuit in circuits] == [True] * 5
    assert pc_core.HMM.random(2, 3).log_prob(rows).is_cuda


def test_circuit_structure_distilling_and_files(far, tmp_path):
    rows = torch.tensor(random_rows(0, [3, 2], 500)).repeat(1, 2)
    gpu, cpu = pc_core.chow_liu(rows.to(far)), pc_core.chow_liu(rows)
    torch.testing.assert_close(gpu.marginals(rows).cpu(), cpu.marginals(rows))
    taught = pc_core.hclt(rows.to(far), 6)
    taught.distill(rows, rows[:, :2], progress=False)
    taught.save(tmp_path)
    expected = cpu.log_prob(rows).mean().item()
    assert pc_core.load(tmp_path).log_prob(rows).mean().item() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("sparse", [False, True])
def test_decoding(far, sparse):
    tokenizer = make_byte_level_tokenizer()
    guide = random_hmm(0, 8, len(tokenizer), sparse)
    cpu = gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, guide)
    gpu = gelato.SteeredModel(
        make_tiny_model(tokenizer).to(far), tokenizer, guide.to(dtype=torch.float32)
    )
    case = oracle.both(oracle.in_order("cat", "é"), oracle.sentences(1, 1))
    inputs = tokenizer(["The"], return_tensors="pt")
    logits = torch.zeros(1, len(tokenizer))
    expected = cpu.processor(case.constraint, inputs)(inputs.input_ids, logits)
    actual = gpu.processor(case.constraint, inputs)(inputs.input_ids.to(far), logits.to(far))
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    for do_sample in False, True:
        results = gpu.generate(case.constraint, n=4, do_sample=do_sample, seed=0)
        assert [case.check(result.text, "") for result in results] == [True] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("sparse", [False, True])
def test_replayed_steps_match_the_cpu_and_never_wait(sparse):
    lm, constraints = make_steered_model(), list_mixed_constraints(9)
    specs = [RowSpec(lm.compiler.select_automaton(each, 48), 48) for each in constraints]
    guide = random_hmm(0, 8, len(lm.vocabulary), sparse)
    cpu, gpu = BatchState(guide), BatchState(guide.to("cuda", torch.float32))
    for batch in cpu, gpu:
        batch.add_rows(specs)
    generator = torch.Generator().manual_seed(0)
    for step in range(20):
        log_probs = torch.randn(len(specs), guide.vocab_size, generator=generator)
        expected = cpu.score(log_probs.double()).values
        tokens = expected.argmax(1)
        cpu.advance(tokens)
        log_probs, tokens = log_probs.cuda(), tokens.cuda()
        try:
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            actual = gpu.score(log_probs).values
            gpu.advance(tokens)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["json", "many"])
def test_formats_many_words_and_other_modes(far, kind):
    tokenizer = make_byte_level_tokenizer()
    guide = random_hmm(0, 8, len(tokenizer), sparse=True)
    cpu = gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, guide)
    gpu = gelato.SteeredModel(make_tiny_model(tokenizer).to(far), tokenizer, guide)
    if kind == "json":
        pytest.importorskip("outlines_core")
        constraint = gelato.Json({"type": "string", "maxLength": 80})
    else:
        bans = ~gelato.Contains(*(f"zz{number}" for number in range(100)))
        constraint = All.of(*map(gelato.Contains, "abcdefghijké"), bans)
    inputs = tokenizer(["The"], return_tensors="pt")
    logits = torch.zeros(1, len(tokenizer))
    expected = cpu.processor(constraint, inputs, 32)(inputs.input_ids, logits)
    actual = gpu.processor(constraint, inputs, 32)(inputs.input_ids.to(far), logits.to(far))
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    results = gpu.generate(constraint, max_new_tokens=28, explain=True)
    results += gpu.posterior(constraint, "", 8, max_new_tokens=28).results
    results += gpu.infill("", ".", gelato.Contains("cat"), max_new_tokens=6, do_sample=True)
    assert all(constraint.holds(result.text) for result in results[:-1])
    assert oracle.contains("cat").check(results[-1].text, "")
    assert constraint.holds("".join(gpu.stream(constraint, max_new_tokens=28)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("bfloat16", 1.0)])
def test_adapters_and_reranking(far, tmp_path, dtype, tolerance):
    tokenizer, base = make_byte_level_tokenizer(), tmp_path / "model"
    tokenizer.save_pretrained(base)
    make_tiny_model(tokenizer).save_pretrained(base)
    factors = {"transformer.h.0.attn.c_proj.weight": (torch.eye(16, 2), torch.eye(2, 16))}
    Adapter(str(base), factors).save(tmp_path / "tuned")
    case = oracle.contains("cat")
    gpu, cpu = (
        gelato.load(tmp_path / "tuned", guide="none", reranker=base, device=device, dtype=own)
        for device, own in ((far, dtype), ("cpu", "float64"))
    )
    for result in gpu.generate(case.constraint, n=4, max_new_tokens=6):
        assert case.check(result.text, "")
        expected = compute_model_log_prob(cpu, "", result.token_ids)
        assert result.log_prob == pytest.approx(expected, abs=tolerance)


def test_distilling(far, tmp_path):
    tokenizer = make_byte_level_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    make_tiny_model(tokenizer).save_pretrained(tmp_path / "model")
    options = {
        "tokens": 10_000 if far == "cuda" else 3000,
        "length": 16,
        "batch_size": 64,
        "states": 8,
        "progress": False,
    }
    gpu, cpu = (
        gelato.distill(tmp_path / "model", tmp_path / device, device=device, **options).metadata
        for device in (far, "cpu")
    )
    assert gpu["held_out_log_prob"] == pytest.approx(cpu["held_out_log_prob"], abs=0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_grid_gaussians(far, kind):
    cpu, gpu, given = twins(0)[0], twins(0, torch.float32)[0].to(far), evidence(1, *kind)
    options = {"check_device": False, "check_dtype": False, "rtol": 1e-3, "atol": 1e-3}
    with torch.no_grad():
        torch.testing.assert_close(gpu.moments(given), cpu.moments(given), **options)
    rows = cpu.sample(200, seed=0)
    actual, expected = (p.fit(rows, epochs=3, batch_size=None, progress=False) for p in (gpu, cpu))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("block", [1, 2])
def test_image_posteriors(far, block):
    def answers(device, dtype):
        guide = Guide(pc_core.load(BUNDLED / "ddpm-cifar10-32").to(device, dtype))
        known = Known(images.to(device, dtype), holes.to(device), block)
        posteriors = Posteriors(guide, known)
        return posteriors.guess(), posteriors.correction(z.to(device, dtype), 0.5)

    guide = Guide(pc_core.load(BUNDLED / "ddpm-cifar10-32"))
    images = guide.view.enlarged(guide.circuit.sample(2, seed=0))
    z = images + 0.5 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    holes = torch.full((2, 1, 32, 32), block > 1)
    holes[0, :, 8:], holes[1, ..., :20] = True, True
    actual, expected = answers(far, torch.float32), answers("cpu", torch.float64)
    options = {"check_device": False, "check_dtype": False, "rtol": 0, "atol": 2e-3}
    torch.testing.assert_close(actual, expected, **options)


def test_inpainting(far, tmp_path):
    from tests.tiramisu.toys import QUICK, pipeline

    pipeline().save_pretrained(tmp_path / "model")
    tiramisu.distill(tmp_path / "model", tmp_path / "guide", device=far, **QUICK)
    photo = pytest.importorskip("PIL.Image").linear_gradient("L").resize((24, 24))
    gpu, cpu = (
        tiramisu.load(tmp_path / "model", guide=tmp_path / "guide", device=x, dtype="float32")
        for x in (far, "cpu")
    )
    actual, expected = (list(x.inpaint(photo, "left", steps=3).tobytes()) for x in (gpu, cpu))
    assert actual == pytest.approx(expected, abs=4)
