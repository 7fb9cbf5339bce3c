"""Regular expressions, templates and gaps, against `re` and enumeration."""

import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gelato
from gelato import Contains, Infill, Regex, Sentences, Template, TooLarge, Unsatisfiable, Words
from gelato.compiler.compiler import Compiler
from gelato.compiler.regex.machine import compile_pattern
from gelato.errors import InvalidConstraint, UnsupportedConstraint
from pc_core import HMM
from tests.gelato import oracle
from tests.gelato.patterns import generate_pattern, is_match
from tests.gelato.support import (
    OTHER_BYTES,
    PARTIAL_TOKENS,
    compile_automaton,
    decode_tokens,
    enumerate_sequences,
    is_accepted,
)
from tests.gelato.toys import (
    make_constant_model,
    make_letter_tokenizer,
    make_sentencepiece_tokenizer,
    make_tiny_model,
    make_vocabulary,
)

LETTERS = "aabbAéÉ \n\u0663\u212a"


@settings(max_examples=500)
@given(st.integers())
def test_machines_agree_with_re(seed):
    rng = random.Random(seed)
    pattern = generate_pattern(rng)
    machine = compile_pattern(pattern)
    for _ in range(150):
        text = "".join(rng.choices(LETTERS, k=rng.randint(0, 4)))
        assert is_match(machine, text) == bool(re.fullmatch(pattern, text)), (pattern, text)


@settings(max_examples=100)
@given(st.integers(), st.booleans())
def test_token_automata_agree_with_re_under_any_split(seed, negated):
    rng = random.Random(seed)
    pattern = generate_pattern(rng, 2)
    vocabulary = make_vocabulary(["a", "b", "ab", " ", "\n", *PARTIAL_TOKENS, *OTHER_BYTES])
    automaton = compile_automaton(~Regex(pattern) if negated else Regex(pattern), vocabulary)
    for _ in range(300):
        tokens = rng.choices(range(5 + len(PARTIAL_TOKENS)), k=rng.randint(0, 4))
        text = decode_tokens(vocabulary, tokens)
        expected = text is not None and bool(re.fullmatch(pattern, text)) != negated
        assert is_accepted(automaton, tokens) == expected, (pattern, tokens)


def compute_first_token_probabilities(lm, constraint, budget):
    inputs = lm.tokenizer(["a"], return_tensors="pt")
    logits = lm.model(**inputs).logits[:, -1]
    return lm.processor(constraint, inputs, budget)(inputs.input_ids, logits).exp()[0].tolist()


def test_allowed_texts_are_equally_likely_where_masking_would_favour_one():
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.5, 0.5, 0.0]])
    lm = gelato.SteeredModel(make_constant_model(tokenizer, [0.5, 0.5, 0]), tokenizer, guide)
    assert compute_first_token_probabilities(lm, Regex("aa|ba|bb"), 2) == pytest.approx(
        [1 / 3, 2 / 3, 0]
    )


@pytest.mark.parametrize(("budget", "probability"), [(5, 1 / 2), (3, 4 / 7), (2, 2 / 3)])
def test_a_prompted_format_weights_by_the_completion_probability(budget, probability):
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.4, 0.4, 0.2]])
    lm = gelato.SteeredModel(make_constant_model(tokenizer, [0.4, 0.4, 0.2]), tokenizer, guide)
    inputs = lm.tokenizer(["a"], return_tensors="pt")
    processor = lm.processor(Regex("a|b{1,3}a"), inputs, budget, prompted=True)
    assert processor(inputs.input_ids, torch.zeros(1, 3)).exp()[0, 0] == pytest.approx(probability)


@pytest.mark.parametrize("budget", range(1, 13))
def test_the_pattern_completes_when_the_model_never_emits_a_quote(budget):
    letters = '{}":a '
    tokenizer = make_letter_tokenizer(letters)
    model = make_constant_model(tokenizer, [float(letter == "a") for letter in letters] + [0])
    lm = gelato.SteeredModel(model, tokenizer, "none")
    pattern = r'\{"a": "[a-z ]*"\}'
    if budget < len('{"a": ""}'):
        with pytest.raises(Unsatisfiable, match="at least 9 tokens"):
            lm.generate(Regex(pattern), max_new_tokens=budget)
    else:
        for options in {}, {"num_beams": 1}, {"do_sample": True}, {"prompted": True}:
            (result,) = lm.generate(Regex(pattern), max_new_tokens=budget, **options)
            assert re.fullmatch(pattern, result.text)


def test_sentencepiece_generates_literals_without_a_leading_space():
    tokenizer = make_sentencepiece_tokenizer()
    lm = gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, "none")
    assert [result.text for result in lm.generate(Regex("a>"), n=3)] == ["a>"]
    assert lm.generate(Regex("東京|😨"), do_sample=True, seed=0)[0].text in ("東京", "😨")
    assert re.fullmatch(r".+[^ ]>\.", lm.generate(Infill(">.", Regex(".+[^ ]")))[0].text)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r"(a)\1", "back-reference"),
        (r"(a)?(?(1)b|c)", "conditional"),
        (r"(?>a*)", "atomic"),
        (r"a*+", "possessive"),
        (r"a(?<=ba)", "look-behind"),
        (r"a\B", r"\\B"),
    ],
)
def test_unsupported_features_are_refused_by_name(pattern, name):
    with pytest.raises(UnsupportedConstraint, match=name):
        Regex(pattern)


@pytest.mark.parametrize(("pattern", "message"), [("(a", "not a valid"), (b"a", "takes a string")])
def test_malformed_patterns_are_refused(pattern, message):
    with pytest.raises(InvalidConstraint, match=message):
        Regex(pattern)


@pytest.mark.parametrize("pattern", ["(a|b)*a(a|b){24}", "(a{999}){999}", "(" * 999 + ")" * 999])
def test_oversized_patterns_name_the_limit(pattern):
    with pytest.raises(TooLarge, match="limit"):
        Compiler(make_vocabulary("ab")).select_automaton(Regex(pattern), 32)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (Template("The ___ chased the ___."), "The old dog chased the ball.", True),
        (Template("The ___ chased the ___."), "The  chased the ball.", False),
        (Template("a (___)+"), "a (x)+", True),
        (Template("a (___)+"), "a xx", False),
        (Template("___!", words=2), "so good!", True),
        (Template("___!", words=(1, 2)), "so very good!", False),
        (Template("___!"), "so\ngood!", False),
    ],
)
def test_templates_hold(template, text, expected):
    assert template.holds(text) == expected


@settings(max_examples=40)
@given(st.integers())
def test_gaps_meet_their_constraint_and_end_with_the_suffix(seed):
    rng = random.Random(seed)
    tokens = [" cat", " dog", ".", "s"]
    vocabulary = make_vocabulary(tokens)
    gap = oracle.draw_case(rng, ["cat", "dog"], ["."], 2, depth=1)
    suffix = "".join(rng.choices(tokens, k=rng.choice([1, 2, 10])))
    automaton = compile_automaton(Infill(suffix, gap.constraint), vocabulary)
    for prefix in enumerate_sequences(len(tokens), 4):
        text = decode_tokens(vocabulary, prefix)
        accepted = is_accepted(automaton, [*prefix, *vocabulary.encode(suffix)])
        assert accepted <= gap.check(text, "")
        if vocabulary.encode(suffix)[0] not in prefix:
            assert accepted == gap.check(text, "")
        if is_accepted(automaton, prefix):
            assert text.endswith(suffix)
            assert gap.check(text.removesuffix(suffix), "")


@pytest.mark.parametrize("options", [{}, {"num_beams": 1}, {"do_sample": True, "seed": 0, "n": 8}])
def test_formats_combine_with_the_other_constraints(toy, options):
    pattern = r"[a-zé一-龥 ]{8,30}\."
    constraint = Regex(pattern) & ~Regex(".*at.*") & Contains("dog") & Words(2, 4) & Sentences(1)
    for result in toy.generate(constraint, max_new_tokens=14, **options):
        assert re.fullmatch(pattern, result.text)
        assert "at" not in result.text
        assert oracle.both(oracle.contains("dog"), oracle.words(2, 4)).check(result.text, "")
    either = Template("The ___ ran.", words=1) | Regex("[0-9]{3}")
    for result in toy.generate(either, max_new_tokens=9, **options):
        assert re.fullmatch(r"The \S+ ran\.|[0-9]{3}", result.text)


def test_the_gap_is_conditioned_on_the_suffix(gpt2):
    suffixes = " and began to read the first chapter.", " and walked out into the street."
    gaps = [gpt2.infill("She opened the ", suffix, Words(1))[0].text for suffix in suffixes]
    assert gaps == ["book", "door"]


@pytest.mark.parametrize(("do_sample", "suffix"), [(False, "sat"), (True, "é東.")])
def test_infilled_texts_meet_the_constraint_alone(toy, do_sample, suffix):
    results = toy.infill("The", suffix, Contains("dog"), 2, 6, do_sample, seed=0)
    assert len(results) == 2
    for result in results:
        assert oracle.contains("dog").check(result.text, "The")
        assert result.text.endswith(" ")
        assert len(result.token_ids) <= 6


def test_length_limits_hold_when_the_look_ahead_merges_states():
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.5, 0.4, 0.1]])
    lm = gelato.SteeredModel(make_constant_model(tokenizer, [1, 0, 0]), tokenizer, guide)
    pattern = "a{0,40}b(?:a{0,99}b)?"
    (result,) = lm.generate(Regex(pattern), max_new_tokens=100, num_beams=1, prompted=True)
    assert re.fullmatch(pattern, result.text)
    assert result.text.startswith("a" * 40 + "ba")
