import collections
import functools

import pytest
import torch
import transformers

import gelato
from gelato import Contains, Sentences, Unsatisfiable, Words
from pc_core import HMM
from tests.gelato import oracle
from tests.gelato.toys import (
    make_byte_level_tokenizer,
    make_constant_model,
    make_letter_tokenizer,
    make_sentencepiece_tokenizer,
    make_tiny_model,
)
from tests.hmms import random_hmm

CASE = oracle.both(oracle.in_order("cat", "dog"), oracle.contains("é"))
MODES = [{}, {"do_sample": True}, {"do_sample": True, "num_beams": 3}, {"weight": 0.3}]


def compute_model_log_prob(lm, prompt, tokens):
    context = lm.tokenizer.encode(prompt) or [lm.tokenizer.bos_token_id]
    logits = lm.model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(1)[range(len(tokens)), tokens].sum().item()


def assert_valid_results(lm, case, prompt, results):
    for result in results:
        assert case.check(result.text, prompt)
        assert lm.tokenizer.decode(result.token_ids).strip() == result.text.strip()
        expected = compute_model_log_prob(lm, prompt, result.token_ids)
        assert result.log_prob == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("options", MODES)
def test_batches_hold_and_report_the_models_own_probability(toy, options):
    cases = [CASE, oracle.sentences(1, 1), oracle.words(2, 2)]
    prompts = ["", "A dog saw the cat on a", "The"]
    actual = toy.generate([case.constraint for case in cases], prompts, 3, 12, seed=0, **options)
    assert [len(results) for results in actual] == [3, 3, 3]
    for case, prompt, results in zip(cases, prompts, actual, strict=True):
        assert_valid_results(toy, case, prompt, results)


def test_a_batch_gives_what_each_prompt_gives_alone(toy):
    prompts = ["The", "A dog saw the cat on a"] * 10
    alone = [toy.generate(CASE.constraint, prompt, max_new_tokens=8)[0] for prompt in prompts[:2]]
    together = toy.generate(CASE.constraint, prompts, max_new_tokens=8)
    assert [results[0].text for results in together] == [result.text for result in alone] * 10


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("Llama", {"num_key_value_heads": 1, "intermediate_size": 32}),
        ("Mistral", {"num_key_value_heads": 2, "intermediate_size": 32, "sliding_window": 4}),
        ("GPTNeoX", {"intermediate_size": 32}),
        ("Mamba", {}),
        ("OpenAIGPT", {}),
    ],
)
def test_other_architectures_with_sentencepiece(family, extra):
    tokenizer = make_sentencepiece_tokenizer()
    model = make_tiny_model(
        tokenizer,
        config_class=functools.partial(getattr(transformers, family + "Config"), **extra),
        model_class=transformers.AutoModelForCausalLM.from_config,
    )
    lm = gelato.SteeredModel(model, tokenizer, "none")
    prompts = ["the cat a dog", "a"]
    for prompt, results in zip(prompts, lm.generate(CASE.constraint, prompts, 2, 10), strict=True):
        assert_valid_results(lm, CASE, prompt, results)


@pytest.fixture
def coin():
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.5, 0.5, 0.0]])
    return gelato.SteeredModel(make_constant_model(tokenizer, [0.5, 0.5, 0]), tokenizer, guide)


def test_samples_follow_the_true_conditional(coin):
    results = coin.generate(Contains("aa", "ba", "bb"), "", 6000, 2, do_sample=True, seed=0)
    shares = {text: n / 6000 for text, n in collections.Counter(r.text for r in results).items()}
    assert shares == pytest.approx({"aa": 1 / 3, "ba": 1 / 3, "bb": 1 / 3}, abs=0.02)


def test_beams_give_no_duplicates_and_no_filler(coin):
    results = coin.generate(Contains("ab", "ba"), n=8, max_new_tokens=2)
    assert sorted(result.text for result in results) == ["ab", "ba"]


def test_a_seed_repeats_and_leaves_the_global_generator_alone(toy):
    before = torch.get_rng_state()
    a, b, c = (toy.generate(Contains("cat"), n=4, do_sample=True, seed=s) for s in (1, 1, 2))
    assert a == b != c
    assert torch.equal(before, torch.get_rng_state())


def test_a_repeat_that_the_constraint_needs_is_written(toy):
    case = oracle.contains("the cat the cat the cat")
    assert_valid_results(toy, case, "A", toy.generate(case.constraint, "A", max_new_tokens=6))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"constraint": Contains("cat") & ~Contains("cat")}, Unsatisfiable, "contradicts"),
        ({"constraint": [Contains("cat")] * 20 + [Words(200)]}, Unsatisfiable, "at least"),
        ({"constraint": "cat"}, ValueError, "expected a constraint"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 10**9}, gelato.TooLarge, "limit"),
        ({"max_new_tokens": 200}, ValueError, "context of 128"),
        ({"n": 0}, ValueError, "n must"),
        ({"n": 3, "num_beams": 2}, ValueError, "at least 3 beams"),
        ({"weight": 2}, ValueError, "weight"),
        ({"temperature": 0}, ValueError, "temperature"),
    ],
)
def test_mistakes_are_refused_before_the_model_runs(toy, arguments, error, message):
    toy.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(error, match=message):
        toy.generate(**{"constraint": Contains("cat")} | arguments)


def test_a_model_without_a_guide_keeps_the_guarantee_and_says_how_to_get_one(toy_directory):
    with pytest.warns(UserWarning, match="gelato distill"):
        lm = gelato.load(toy_directory, device="cpu")
    assert lm.guide.states == 1
    assert (lm.tokenizer.padding_side, lm.tokenizer.pad_token) == ("left", lm.tokenizer.eos_token)
    assert_valid_results(lm, CASE, "", lm.generate(CASE.constraint, n=5, do_sample=True, seed=0))


def test_half_precision(toy_directory):
    lm = gelato.load(toy_directory, guide="none", dtype="bfloat16")
    assert CASE.check(lm.generate(CASE.constraint & Sentences(1))[0].text, "")


@pytest.mark.parametrize(
    ("extra", "metadata"), [(1, {}), (-9, {}), (0, {"vocabulary": "0"}), (0, {"end_token": 3})]
)
def test_a_guide_for_another_vocabulary_is_refused(extra, metadata):
    tokenizer = make_byte_level_tokenizer()
    guide = random_hmm(0, 2, len(tokenizer) + extra)
    guide.metadata = metadata
    with pytest.raises(ValueError, match="another vocabulary"):
        gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, guide)
