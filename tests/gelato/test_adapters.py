"""Adapters, half precision, and the bundled models."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import gelato
from gelato import Contains, InOrder, Sentences, Words
from gelato.integrations.transformers.lora import BUNDLED, Adapter
from tests.gelato import oracle
from tests.gelato.test_generate import compute_model_log_prob
from tests.hmms import random_hmm

WEIGHT_NAME = "transformer.h.0.attn.c_attn.weight"


def create_factors(row_count=16):
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(row_count, 2, generator=generator).half()
    right = torch.randn(2, 48, generator=generator).half()
    return {WEIGHT_NAME: (left, right)}


@pytest.fixture
def adapter_directory(toy_directory, toy, tmp_path):
    Adapter(str(toy_directory), create_factors(), True, defaults={"weight": 0.4}).save(
        tmp_path / "tuned"
    )
    random_hmm(1, 3, len(toy.tokenizer)).save(tmp_path / "tuned" / "guide")
    return tmp_path / "tuned"


def test_an_adapter_loads_merged_and_with_its_own_guide(adapter_directory, toy_directory):
    lm = gelato.load(adapter_directory, device="cpu")
    base = AutoModelForCausalLM.from_pretrained(toy_directory).get_parameter(WEIGHT_NAME)
    left, right = create_factors()[WEIGHT_NAME]
    expected = base.double() + left.double() @ right.double()
    torch.testing.assert_close(lm.model.get_parameter(WEIGHT_NAME), expected.float())
    assert lm.guide.states == 3


def test_an_adapter_loads_by_hub_id(adapter_directory, monkeypatch):
    monkeypatch.setattr("pc_core.files.hf_hub_download", lambda _, name: adapter_directory / name)
    monkeypatch.setattr("pc_core.checkpoints._needs_cache", lambda *_: False)
    monkeypatch.setattr(
        "gelato.integrations.transformers.lora.snapshot_download", lambda _: adapter_directory
    )
    assert gelato.load("someone/tuned", device="cpu").guide.states == 3


def test_a_tuned_model_reads_the_keywords_and_uses_its_defaults(adapter_directory):
    lm = gelato.load(adapter_directory, device="cpu")
    constraint = InOrder("cat", ["dog", "mat"]) & ~Contains("saw") & Contains("cat") & Words(2, 9)
    assert lm.full_prompt(constraint, "The") == "<end> cat dog<end>The"
    assert lm.full_prompt(InOrder("Cat", "DOG"), "The") == "<end> cat dog<end>The"
    assert lm.full_prompt(Words(3), "The") == "The"
    results = lm.generate(constraint, "The", 3, 10)
    assert results == lm.generate(constraint, "The", 3, 10, weight=0.4)
    expected = compute_model_log_prob(lm, "<end> cat dog<end>The", results[0].token_ids)
    assert results[0].log_prob == pytest.approx(expected, abs=2e-3)
    inputs = lm.tokenizer(lm.full_prompt(constraint), return_tensors="pt")
    processors = [lm.processor(constraint, inputs, 10)]
    output = lm.model.generate(**inputs, max_new_tokens=10, logits_processor=processors)
    (greedy,) = lm.generate(constraint, max_new_tokens=10, num_beams=1)
    new_tokens = output[0, inputs["input_ids"].shape[1] :]
    assert lm.tokenizer.decode(new_tokens, skip_special_tokens=True) == greedy.text


def test_invalid_adapters_are_rejected(adapter_directory, toy_directory, tmp_path):
    with pytest.raises(gelato.UnsupportedModel, match="reads keywords"):
        gelato.load(adapter_directory, reranker=adapter_directory)
    with pytest.raises(gelato.UnsupportedModel, match="another vocabulary"):
        gelato.load(adapter_directory, reranker="distilbert/distilgpt2")
    Adapter(str(toy_directory), create_factors(row_count=15)).save(tmp_path / "mismatched")
    with pytest.raises(gelato.ModelLoadError, match="does not fit"):
        gelato.load(tmp_path / "mismatched")
    weights = next(adapter_directory.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(gelato.ModelLoadError, match="cut short"):
        gelato.load(adapter_directory)


def test_a_directory_has_priority_over_a_bundled_name(toy_directory, tmp_path, monkeypatch):
    shutil.copytree(toy_directory, tmp_path / "commongen")
    monkeypatch.chdir(tmp_path)
    assert gelato.load("commongen", guide="none").model.config.hidden_size == 16


def test_bfloat16_keeps_gpt2s_probabilities(gpt2):
    half_model = gelato.load("openai-community/gpt2", device="cpu", dtype="bfloat16").model
    tokens = gpt2.tokenizer("A dog catches a frisbee in the park.", return_tensors="pt").input_ids
    with torch.no_grad():
        exact, approximate = (
            model(tokens).logits.log_softmax(2) for model in (gpt2.model, half_model)
        )
    assert half_model.dtype == torch.bfloat16
    assert (exact.exp() * (exact - approximate)).sum(2).mean() < 2e-3


@pytest.mark.parametrize("name", ["commongen", "commongen-supervised"])
def test_the_bundled_models_write_one_short_sentence(name):
    lm = gelato.load(name, device="cpu")
    assert "commongen" in lm.guide.metadata["model"]
    constraint = Contains("dog") & Contains("catch", inflect=True) & Contains("ball") & Sentences(1)
    (result,) = lm.generate(constraint)
    catch = oracle.contains("catch", "catches", "catching", "caught")
    for case in catch, oracle.in_order("dog", "ball"), oracle.words(5, 10), oracle.sentences(1, 1):
        assert case.check(result.text)


def test_the_bundled_models_are_small():
    assert sum(path.stat().st_size for path in BUNDLED.glob("commongen*/**/*.*")) <= 15e6
