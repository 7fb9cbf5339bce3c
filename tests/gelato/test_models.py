"""Other kinds of model, chats, streaming and explanations."""

import json
import math
import re

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import LlamaConfig, LlamaForCausalLM

import gelato
from gelato import Contains, Json, Regex, Unsatisfiable
from gelato.distillation.chat_prompts import DEFAULT_CHAT_PROMPTS
from gelato.integrations.transformers.language_model import LanguageModel
from gelato.integrations.transformers.session import ModelSession
from pc_core import HMM
from tests.gelato import oracle
from tests.gelato.toys import (
    END,
    make_byte_level_tokenizer,
    make_constant_model,
    make_letter_tokenizer,
    make_sentencepiece_tokenizer,
    make_tiny_model,
)

TEMPLATE = (
    "{% for m in messages %}<end>{{ m.role }}: {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<end>assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "a cat"}]


def create_llama(tokenizer):
    def create_config(**options):
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16}
        return LlamaConfig(**options | sizes)

    return make_tiny_model(tokenizer, config_class=create_config, model_class=LlamaForCausalLM)


@pytest.mark.parametrize(
    "create_tokenizer", [make_byte_level_tokenizer, make_sentencepiece_tokenizer]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_tokenizer_in_each_precision(tmp_path, create_tokenizer, dtype):
    tokenizer = create_tokenizer()
    for part in tokenizer, create_llama(tokenizer):
        part.save_pretrained(tmp_path)
    lm = gelato.load(tmp_path, guide="none", device="cpu", dtype=dtype)
    pattern = "(cat|東京)>[α-ω]{1,3}"  # noqa: RUF001
    inputs = lm.tokenizer(["a", "the cat"], return_tensors="pt", padding=True)
    processor = lm.processor(Regex(pattern), inputs, 12)
    output = lm.model.generate(**inputs, max_new_tokens=12, logits_processor=[processor])
    texts = lm.tokenizer.batch_decode(
        output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    texts += [result.text for result in lm.generate(Regex(pattern), n=3, max_new_tokens=12)]
    assert all(re.fullmatch(pattern, text) for text in texts)


@torch.no_grad()
@pytest.mark.parametrize("prompts", [[[1, 2, 3], [4]], [[1, 2], [3, 4]]])
def test_grouped_attention_matches_the_forward_pass(prompts):
    model = create_llama(make_byte_level_tokenizer())
    session = ModelSession(model, prompts, 2)
    session.advance(torch.tensor([7, 8]))
    for prompt, token, logits in zip(prompts, (7, 8), session.logits, strict=True):
        torch.testing.assert_close(
            logits, model(torch.tensor([[*prompt, token]])).logits[0, -1], atol=1e-4, rtol=1e-4
        )


def test_any_of_several_end_tokens_ends_a_text():
    tokenizer = make_letter_tokenizer("ab#")
    model = make_constant_model(tokenizer, [0.3, 0.2, 0.4, 0.1])
    model.generation_config.eos_token_id = [2, 3]
    lm = gelato.SteeredModel(model, tokenizer, "none")
    results = lm.generate(Regex("a.*"), n=30, max_new_tokens=6, do_sample=True, seed=0)
    assert all(re.fullmatch("a[ab]*", result.text) for result in results)
    posterior = lm.posterior(Regex("a"), particles=64, max_new_tokens=3, seed=0)
    assert [result.text for result in posterior.results] == ["a"]
    assert math.exp(posterior.log_evidence) == pytest.approx(0.3 * 0.5, rel=1e-4)


def test_a_chat_is_its_template_with_one_start_token(toy):
    with pytest.raises(gelato.UnsupportedModel, match="no chat template"):
        toy.generate(Contains("dog"), CHAT)
    tokenizer = toy.tokenizer
    tokenizer.chat_template = TEMPLATE
    start_token = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{END} $A", None, [(END, start_token)]
    )
    text = toy.full_prompt(Contains("dog"), CHAT)
    assert text == "<end>user: a cat<end>assistant:"
    assert LanguageModel(toy.model, tokenizer).encode_prompt(text, 1).count(start_token) == 2
    assert toy.generate(Contains("dog"), CHAT) == toy.generate(Contains("dog"), text)
    assert len(toy.generate(Contains("dog"), [CHAT, "a", CHAT], max_new_tokens=4)) == 3
    with pytest.raises(gelato.InvalidArgument, match='"role" and a "content"'):
        toy.generate(Contains("dog"), [{"text": "hello"}])


@pytest.mark.parametrize(
    ("template", "prefix"),
    [(f"$A {END}", []), (f"{END} $A {END}", [2]), (f"$A {END} {END}", []), (f"{END} $A", [2])],
)
def test_a_prompt_keeps_only_leading_special_tokens(template, prefix):
    tokenizer = make_letter_tokenizer("ab")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, None, [(END, 2)])
    language_model = LanguageModel(make_tiny_model(tokenizer), tokenizer)
    assert language_model.encode_prompt("ba", 1) == [*prefix, 1, 0]
    assert language_model.encode_prompt(f"b{END}", 1) == [*prefix, 1, 2]
    assert language_model.encode_prompt("", 1) == [2]


@pytest.mark.parametrize(
    "message", ["{{ m.content }}<turn>", "{{ m.content }} <turn>a", "<turn>{{ m.content }}"]
)
def test_the_end_of_turn_token_of_a_chat_template_ends_a_text(message):
    tokenizer = make_letter_tokenizer("ab")
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}" + message + "{% endfor %}"
    model = make_constant_model(tokenizer, [0.3, 0.1, 0, 0.6])
    lm = gelato.SteeredModel(model, tokenizer, "none")
    assert lm.generate(Regex("a+"), CHAT, max_new_tokens=8, num_beams=1)[0].text == "a"
    assert LanguageModel(model, tokenizer).end_tokens == [2, 3]


def test_plain_text_after_an_answer_is_not_an_end_token():
    tokenizer = make_letter_tokenizer("ab")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}b{% endfor %}"
    assert LanguageModel(make_tiny_model(tokenizer), tokenizer).end_tokens == [2]


def test_a_chat_model_is_distilled_from_its_answers(tmp_path, monkeypatch):
    tokenizer = make_byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in tokenizer, make_tiny_model(tokenizer):
        part.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(
        "gelato.distillation.pipeline.DEFAULT_CHAT_PROMPTS", DEFAULT_CHAT_PROMPTS[:3]
    )
    options = {"tokens": 300, "length": 6, "batch_size": 16, "states": 4, "progress": False}
    default_guide = gelato.distill(tmp_path / "model", tmp_path / "default_guide", **options)
    explicit_guide = gelato.distill(
        tmp_path / "model",
        tmp_path / "explicit_guide",
        prompts=DEFAULT_CHAT_PROMPTS[:3],
        chat=True,
        **options,
    )
    assert default_guide.metadata["run"] == explicit_guide.metadata["run"]
    assert "--chat" in explicit_guide.metadata["command"]


def test_smollm_answers_in_json_with_its_bundled_guide():
    lm = gelato.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    assert lm.guide.states > 1
    schema = {"properties": {"city": {"enum": ["Rome", "Paris", "Oslo"]}}, "required": ["city"]}
    chat = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    (result,) = lm.generate(Json(schema), chat, num_beams=1)
    assert json.loads(result.text) == {"city": "Paris"}


@pytest.mark.parametrize("options", [{"do_sample": True, "seed": 4}, {}])
def test_a_stream_is_the_generated_text_in_whole_characters(toy, options):
    constraint = Contains("東京") & Contains("cat")
    chunks = []
    for chunk in toy.stream(constraint, "A", 12, **options):
        assert not torch.is_inference_mode_enabled()
        chunks.append(chunk)
    assert len(chunks) > 2
    assert "".join(chunks) == toy.generate(constraint, "A", 1, 12, num_beams=1, **options)[0].text
    assert oracle.contains("東京").check("".join(chunks), "A")
    with pytest.raises(Unsatisfiable):
        toy.stream(constraint, max_new_tokens=2)


def test_explanations_give_the_shift_and_the_success_probability():
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.5, 0.5, 0.0]])
    lm = gelato.SteeredModel(make_constant_model(tokenizer, [0.5, 0.5, 0]), tokenizer, guide)
    constraint = Regex(".*ab.*")
    steps = lm.explain(constraint, [1, 0, 1], max_new_tokens=3)
    assert [step.text for step in steps] == ["b", "a", "b"]
    assert [step.success for step in steps] == pytest.approx([0.25, 0.5, 1])
    assert [math.exp(step.shift) for step in steps] == pytest.approx([0.5, 2, 2])
    (result,) = lm.generate(constraint, max_new_tokens=3, explain=True)
    assert result.steps == lm.explain(constraint, result.token_ids, max_new_tokens=3)
    assert sum(step.log_prob for step in result.steps) == pytest.approx(result.log_prob)
    with pytest.raises(gelato.InvalidArgument, match="token 2"):
        lm.explain(constraint, [1, 1, 1], max_new_tokens=3)
