import copy
import json

import pytest
import torch

import gelato
from gelato.distillation import corpus, training
from gelato.distillation.teacher import optimize_for_sampling
from gelato.integrations.transformers.session import ModelSession
from pc_core import HMM
from pc_core.files import read_tensors
from pc_core.hmm.em import StepwiseEM
from tests.gelato import oracle
from tests.gelato.toys import make_byte_level_tokenizer, make_tiny_model

OPTIONS = {"tokens": 12_000, "length": 16, "batch_size": 64, "states": 16, "epochs": 2}
OPTIONS |= {"progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def guide_directory(toy_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("guide")
    gelato.distill(toy_directory, directory, **OPTIONS)
    return directory


def test_the_guide_outperforms_a_unigram_on_new_samples_and_steers(toy_directory, guide_directory):
    lm = gelato.load(toy_directory, guide=guide_directory, device="cpu")
    end_token = lm.tokenizer.eos_token_id
    with torch.random.fork_rng():
        torch.manual_seed(0)
        input_ids = torch.full((400, 1), end_token)
        samples = lm.model.generate(
            input_ids, attention_mask=input_ids > 0, do_sample=True, top_k=0, max_new_tokens=16
        )[:, 1:]
    samples = samples[(samples != end_token).all(1)]
    frequencies = samples.flatten().bincount() / samples.numel()
    assert lm.guide.log_prob(samples).sum() > frequencies[samples].log().sum()
    assert lm.guide.metadata["command"].startswith("gelato distill")
    assert oracle.contains("cat").check(lm.generate(gelato.Contains("cat"))[0].text)


@pytest.mark.parametrize(
    ("owner", "name", "interrupted_call"), [(corpus, "sample_model", 5), (StepwiseEM, "step", 15)]
)
def test_an_interrupted_run_resumes_to_the_same_guide(
    toy_directory, guide_directory, tmp_path, monkeypatch, owner, name, interrupted_call
):
    original = getattr(owner, name)
    call_count = 0

    def interrupt_once(*args):
        nonlocal call_count
        call_count += 1
        if call_count == interrupted_call:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(owner, name, interrupt_once)
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_FACTOR", 0)
    with pytest.raises(KeyboardInterrupt):
        gelato.distill(toy_directory, tmp_path, **OPTIONS)
    assert not (tmp_path / "config.json").exists()
    gelato.distill(toy_directory, tmp_path, **OPTIONS)
    assert (tmp_path / "config.json").read_text() == (guide_directory / "config.json").read_text()
    shard_count = len(list(tmp_path.glob("work/shard-*")))
    assert call_count == 1 + (shard_count if name == "sample_model" else 2 * (shard_count - 1))


def test_training_stops_early_and_keeps_the_best(toy_directory, tmp_path):
    metadata = gelato.distill(toy_directory, tmp_path, **OPTIONS | {"epochs": 100}).metadata
    assert len(metadata["held_out_by_epoch"]) < 100
    saved = HMM.load(tmp_path)
    tokens = read_tensors(tmp_path / "work/shard-000000.safetensors")["tokens"]
    score = saved.log_prob(tokens).sum().item() / (tokens >= 0).sum().item()
    assert score == pytest.approx(max(metadata["held_out_by_epoch"]), abs=1e-3)


def test_prompts_from_a_file(toy_directory, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": "The cat"}) + '\n"A dog saw the"\n')
    gelato.distill(toy_directory, tmp_path / "guide", prompts=prompts, **OPTIONS)
    lm = gelato.load(toy_directory, guide=tmp_path / "guide")
    samples = read_tensors(tmp_path / "guide/work/shard-000001.safetensors")["tokens"]
    assert set(lm.tokenizer.batch_decode(samples[:, :2])) == {"The cat", "A dog"}


def test_a_large_shard_is_split_into_steps(toy_directory, tmp_path, monkeypatch):
    step = StepwiseEM.step
    row_counts = []
    monkeypatch.setattr(StepwiseEM, "step", lambda *a: row_counts.append(len(a[1])) or step(*a))
    monkeypatch.setattr(corpus, "_TOKENS_PER_STEP", 400)
    gelato.distill(toy_directory, tmp_path, **OPTIONS | {"tokens": 1, "epochs": 1})
    assert row_counts == [22, 22, 20]


def test_changed_weights_under_the_same_name_are_detected(tmp_path):
    tokenizer = make_byte_level_tokenizer()
    options = OPTIONS | {"tokens": 1}
    for part in tokenizer, make_tiny_model(tokenizer):
        part.save_pretrained(tmp_path / "model")
    gelato.distill(tmp_path / "model", tmp_path / "guide", **options)
    make_tiny_model(tokenizer, seed=1).save_pretrained(tmp_path / "model")
    with pytest.raises(gelato.InvalidArgument, match="samples made with another model"):
        gelato.distill(tmp_path / "model", tmp_path / "guide", **options)


def test_invalid_options_and_output_directories_are_rejected(toy_directory, guide_directory):
    with pytest.raises(gelato.InvalidArgument, match="samples made with another length"):
        gelato.distill(toy_directory, guide_directory, **OPTIONS | {"length": 8})
    with pytest.raises(gelato.InvalidArgument, match="another kind of model"):
        gelato.distill(toy_directory, toy_directory, **OPTIONS)
    with pytest.raises(gelato.InvalidArgument, match="states must be"):
        gelato.distill(toy_directory, guide_directory, **OPTIONS | {"states": 0})


@torch.no_grad()
def test_the_optimized_teacher_matches_gpt2(gpt2):
    tokens = gpt2.tokenizer.encode("The river rose through the night, and by dawn the old bridge")
    expected = gpt2.model(torch.tensor([tokens])).logits[0, 1:].log_softmax(1)
    teacher = copy.deepcopy(gpt2.model)
    optimize_for_sampling(teacher)
    session = ModelSession(teacher, [tokens[:1]], len(tokens))
    for token, log_probs in zip(tokens[1:], expected, strict=True):
        session.advance(torch.tensor([token]))
        assert (log_probs.exp() * (log_probs - session.logits[0].log_softmax(0))).sum() < 0.005
