"""Every kind of constraint, small and large, through every interface at its defaults."""

import functools
import json
import random
import re

import pytest
import torch

import gelato
from gelato import Contains, Json, Regex, Sentences, Template, TooLarge, Unsatisfiable, Words
from gelato.constraints import All
from tests.gelato import oracle
from tests.gelato.toys import make_byte_level_tokenizer, make_tiny_model
from tests.hmms import random_hmm

WORDS = "cat dog mat saw ran the and sat on to a category"
SUMMER = "今年の夏は家族と一緒に北海道へ旅行に行きたい"


def conjoin(*cases):
    return functools.reduce(oracle.both, cases)


def require_words(rng, count):
    return conjoin(*map(oracle.contains, rng.sample(WORDS.split(), count)))


def ban_words(rng, count):
    words = ["".join(rng.choices("bcdfgh", k=6)) for _ in range(count)]
    return oracle.negation(oracle.contains("e", "The cat", *words))


def match_pattern(pattern, constraint=None):
    constraint = Regex(pattern) if constraint is None else constraint
    return oracle.Case(constraint, lambda text, _: bool(re.fullmatch(pattern, text)))


def match_record(count):
    names = [f"k{index}" for index in range(count)]
    properties = {name: {"type": "string", "maxLength": 5} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    return oracle.Case(Json(schema), lambda text, _: list(json.loads(text)) == names)


def match_json_string(case):
    constraint = Json({"type": "string", "maxLength": 12}) & case.constraint
    return oracle.Case(constraint, lambda text, _: case.check(json.loads(text), ""))


KINDS = {
    "keywords": lambda rng: require_words(rng, 2),
    "keywords in parts": lambda rng: conjoin(require_words(rng, 11), oracle.sentences(1, 1)),
    "bans": lambda rng: conjoin(ban_words(rng, 2), oracle.contains("%")),
    "bans in parts": lambda rng: conjoin(ban_words(rng, 38), oracle.words(3, 6)),
    "order": lambda rng: oracle.in_order(*rng.choices(WORDS.split(), k=12)),
    "late word": lambda rng: oracle.contains("cat", at_word=rng.randint(34, 40)),
    "long keyword": lambda rng: oracle.contains(SUMMER),
    "words": lambda rng: oracle.words(rng.randint(34, 40), 45),
    "negated count": lambda rng: oracle.negation(oracle.words(0, rng.randint(33, 36))),
    "sentences": lambda rng: conjoin(oracle.sentences(2, 3), oracle.contains("Dr. Lee")),
    "suffix": lambda rng: conjoin(oracle.ends_with("é!"), require_words(rng, 1)),
    "alternatives": lambda rng: oracle.either(oracle.words(2, 2), require_words(rng, 3)),
    "pattern": lambda rng: match_pattern(r"[a-c]{2,4}-[0-9]"),
    "long pattern": lambda rng: match_pattern(f"[0-9]{{{rng.randint(65, 70)}}}"),
    "template": lambda rng: match_pattern(r"A \S+ ran\.", Template("A ___ ran.", words=1)),
    "JSON": lambda rng: match_record(rng.randint(1, 4)),
    "JSON and keywords": lambda rng: match_json_string(require_words(rng, 2)),
    "JSON and bans in parts": lambda rng: match_json_string(ban_words(rng, 38)),
}


def list_texts(results):
    return [result.text for result in results]


def run_transformers(lm, constraint, prompt, **options):
    inputs = lm.tokenizer([prompt], return_tensors="pt")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        rows = lm.model.generate(**lm.build_generate_kwargs(constraint, inputs, **options))
    return lm.tokenizer.batch_decode(rows[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def run_explain(lm, constraint, prompt):
    (result,) = lm.generate(constraint, prompt, num_beams=1, explain=True)
    return ["".join(step.text for step in result.steps)]


INTERFACES = {
    "default": lambda lm, c, p: list_texts(lm.generate(c, p)),
    "several": lambda lm, c, p: list_texts(lm.generate([c], [p], n=2)[0]),
    "samples": lambda lm, c, p: list_texts(lm.generate(c, p, 2, do_sample=True, seed=0)),
    "explain": run_explain,
    "stream": lambda lm, c, p: ["".join(lm.stream(c, p))],
    "infill": lambda lm, c, p: list_texts(lm.infill(p, "; the", c)),
    "posterior": lambda lm, c, p: list_texts(lm.posterior(c, p, particles=8, seed=0).results),
    "processor": run_transformers,
    "processor, samples": functools.partial(run_transformers, do_sample=True),
    "processor, beams": functools.partial(run_transformers, num_beams=3),
}


@pytest.fixture(scope="module")
def lm():
    tokenizer = make_byte_level_tokenizer()
    guide = random_hmm(0, 4, len(tokenizer), sparse=True)
    return gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, guide)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("kind", KINDS)
def test_constraint_holds_with_default_arguments(lm, kind, interface):
    rng = random.Random(f"{kind}, {interface}")
    case, prompt = KINDS[kind](rng), rng.choice(["The", "A dog.", "The cat sat on a\n"])
    texts = INTERFACES[interface](lm, case.constraint, prompt)
    assert texts
    assert all(case.check(text, prompt) for text in texts), texts


@pytest.mark.parametrize("config", [{}, {"max_new_tokens": 6}, {"max_length": 9}])
def test_processor_and_generate_share_their_default_budget(toy, config):
    toy.model.generation_config.update(**config)
    case, inputs = oracle.in_order("cat", "dog", "mat"), toy.tokenizer("The", return_tensors="pt")
    processor = toy.processor(case.constraint, inputs)
    (row,) = toy.model.generate(**inputs, logits_processor=[processor])
    (plain,) = toy.model.generate(**inputs, suppress_tokens=[toy.tokenizer.eos_token_id])
    assert processor.max_new_tokens == len(plain) - 1
    assert case.check(toy.tokenizer.decode(row[1:], skip_special_tokens=True), "The")


def test_processor_names_the_default_budget_of_generate(toy):
    inputs = toy.tokenizer("The", return_tensors="pt")
    with pytest.raises(Unsatisfiable, match=r"stops after 20 new tokens.*build_generate_kwargs"):
        toy.processor(Words(25), inputs)


@pytest.mark.parametrize("option", [{"stop_strings": "."}, {"eos_token_id": 3}, {"max_time": 1}])
def test_arguments_that_end_a_text_early_are_refused(toy, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        run_transformers(toy, Contains("cat"), "The", **option)


def test_generation_config_cannot_end_a_text_early(toy):
    config = {"stop_strings": [" cat"], "forced_eos_token_id": 3, "max_length": 3}
    toy.model.generation_config.update(**config, eos_token_id=toy.tokenizer.encode(" cat"))
    case = oracle.both(oracle.in_order("cat", "dog"), oracle.ends_with("mat"))
    assert case.check(run_transformers(toy, case.constraint, "The")[0], "The")


@pytest.mark.parametrize(("length", "budget"), [(120, 16), (128, None), (200, None)])
def test_processor_names_both_lengths_near_the_context_limit(toy, length, budget):
    with pytest.raises(ValueError, match=f"{length} tokens.* 128"):
        toy.processor(Contains("cat"), torch.ones(1, length, dtype=torch.long), budget)


def test_default_budget_shrinks_to_the_context(toy):
    (result,) = toy.generate(Contains("dog") & Sentences(1), " cat" * 120)
    assert len(result.token_ids) <= 9
    with pytest.raises(Unsatisfiable, match="context of 128"):
        toy.generate(Words(20), " cat" * 120)


def test_a_long_prompt_and_a_large_budget_do_not_share_a_batch(toy):
    toy.model.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["attention_mask"].shape[1]), with_kwargs=True
    )
    widths = []
    toy.generate([Contains("dog"), Words(60)], [" cat" * 120, "A"], num_beams=1)
    assert 120 < max(widths) <= 128


def test_finish_reason(toy):
    assert toy.generate(Regex(" cat"))[0].finish_reason == "eos"
    assert toy.generate(Words(4), max_new_tokens=4)[0].finish_reason == "length"
    (result,) = toy.generate(Json({"type": "string", "maxLength": 9}) & Words(4, 40), "", 1, 100)
    assert result.finish_reason == "eos"


def test_too_many_keywords_are_refused_by_their_limit(toy):
    with pytest.raises(TooLarge, match="200 unordered keywords are past the limit"):
        toy.generate(All.of(*(Contains(f"w{index}") for index in range(200))))


def test_json_values_are_filled_and_a_tight_budget_is_reported():
    lm = gelato.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    expected = {"name": "Lena Ortiz", "age": 34, "city": "Austin", "email": "lena@mail.example"}
    properties = {name: {"type": "integer" if name == "age" else "string"} for name in expected}
    constraint = Json({"type": "object", "properties": properties, "required": [*expected]})
    request = "Extract name, age, city and email as JSON: {name}, {age}, lives in {city}, {email}"
    chat = [{"role": "user", "content": request.format(**expected)}]
    (result,) = lm.generate(constraint, chat)
    assert (json.loads(result.text), result.finish_reason) == (expected, "eos")
    (result,) = lm.generate(constraint, chat, max_new_tokens=28)
    assert (list(json.loads(result.text)), result.finish_reason) == ([*expected], "length")
