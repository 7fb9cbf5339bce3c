"""Constraints kept in parts: many keywords, and long lists of banned words."""

import random
import re
from functools import reduce

import pytest

from gelato import Contains, Json, Sentences, TooLarge, Unsatisfiable, Words
from gelato.compiler import planner
from gelato.compiler.compiler import Compiler
from gelato.constraints import All
from tests.gelato import oracle
from tests.gelato.support import OTHER_BYTES, PARTIAL_TOKENS
from tests.gelato.test_automata import walk_randomly
from tests.gelato.toys import make_vocabulary

TWENTY = [
    "dog",
    "park",
    "frisbee",
    "sun",
    "river",
    "bread",
    "music",
    "window",
    "letter",
    "doctor",
    "train",
    "garden",
    "coffee",
    "mountain",
    "child",
    "winter",
    "story",
    "horse",
    "café",
    "東京",
]
PHRASES = ["cat", "dog", "c", "cats", "é", "cat dog", "1", "at"]
FILLERS = [f"zz{number}" for number in range(100)]


@pytest.fixture(scope="module")
def common_words(gpt2):
    pieces = (piece.decode(errors="replace") for piece in gpt2.vocabulary.token_bytes)
    return [piece.strip() for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)][:1000]


def test_any_allowed_walk_never_sticks_and_always_holds(monkeypatch):
    monkeypatch.setattr(planner, "MAX_EAGER_KEYWORDS", 0)
    tokens = [" cat", "cat", " c", "at", "CAT", " dog", "s", " ", ".", ". c", " 1"]
    vocabulary = make_vocabulary([*tokens, *PARTIAL_TOKENS, *OTHER_BYTES])
    compiler = Compiler(vocabulary, hidden_state_count=2**30)
    counts = [oracle.words(5, 7), oracle.sentences(1, 2), oracle.sentences(4, 5)]
    walked = 0
    for seed in range(120):
        rng = random.Random(seed)
        budget, prompt = rng.randint(4, 18), rng.choice(["", "x"])
        phrases = rng.sample(PHRASES, len(PHRASES))
        count = rng.choice([0, 2, 4, 5])
        cases = [oracle.contains(phrase) for phrase in phrases[:count]]
        if count < 4 or rng.random() < 0.5:
            cases.append(oracle.negation(oracle.contains(*phrases[count : count + 2], *FILLERS)))
        cases += rng.sample([*counts, oracle.ends_with("s")], rng.randint(0, 2))
        case = reduce(oracle.both, cases)
        try:
            automaton = compiler.select_automaton(
                case.constraint, budget, prompt, rng.random() < 0.5
            )
        except (Unsatisfiable, TooLarge):
            continue
        assert automaton.is_lazy
        for text in walk_randomly(automaton, budget, seed, row_count=4):
            assert case.check(text, prompt), (case.constraint, text)
        walked += 1
    assert walked > 40


def test_feasibility_is_exact_up_to_the_limit():
    words = [f"w{index}" for index in range(planner.MAX_EAGER_KEYWORDS + 1)]
    compiler = Compiler(make_vocabulary([f" {word}" for word in words]))
    keywords = list(map(Contains, words))
    assert not compiler.select_automaton(All.of(*keywords[1:]), 20).is_lazy
    assert compiler.select_automaton(All.of(*keywords), 11).is_lazy
    with pytest.raises(TooLarge, match="no text of at most 10 tokens was found"):
        compiler.select_automaton(All.of(*keywords), 10)


@pytest.mark.parametrize("more", [Sentences(2, 4), Words(30, 34)], ids=repr)
def test_twenty_keywords(gpt2, more):
    constraint = All.of(*map(Contains, TWENTY), more)
    for result in gpt2.generate(constraint, "Yesterday", 2, 72, do_sample=True, seed=0):
        assert all(oracle.contains(word).check(result.text, "y") for word in TWENTY)
        assert more.holds(result.text)


def test_a_thousand_bans_inside_generate(gpt2, common_words):
    banned = [*common_words, "cat", "New York"]
    constraint = ~Contains(*banned) & Contains("catwalk")
    inputs = gpt2.tokenizer(["I live in New", "It was a"], return_tensors="pt", padding=True)
    processor = gpt2.processor(constraint, inputs, 12)
    rows = gpt2.model.generate(
        **inputs, max_new_tokens=12, num_beams=3, logits_processor=[processor]
    )
    for text in gpt2.tokenizer.batch_decode(rows[:, 4:], skip_special_tokens=True):
        assert oracle.contains("catwalk").check(text, "a")
        assert not oracle.contains(*banned).check(text, "a")


def test_bans_and_many_keywords_inside_json(gpt2, common_words):
    keywords = [word for word in TWENTY if word not in common_words][:11]
    schema = Json({"type": "array", "items": {"type": "string"}})
    constraint = All.of(schema, ~Contains(*common_words), *map(Contains, keywords))
    (result,) = gpt2.generate(constraint, "Words:", max_new_tokens=36, num_beams=1)
    assert schema.holds(result.text)
    assert all(oracle.contains(word).check(result.text, "") for word in keywords)
    assert not oracle.contains(*common_words).check(result.text, "")


def test_a_keyword_on_a_long_ban_list_is_unsatisfiable(gpt2, common_words):
    with pytest.raises(Unsatisfiable, match=r"'The'\) contradicts the list"):
        gpt2.generate(~Contains(*common_words) & Contains("The"))


def test_initials_among_many_keywords_fit_one_sentence(gpt2):
    keywords = [*TWENTY[:9], "J. K. Rowling", "Dr. Lee", "e.g.", "Inc."]
    assert gpt2.compiler.find_min_tokens(All.of(*map(Contains, keywords), Sentences(1))) < 32


def test_keywords_that_begin_alike_fit_the_tightest_budget():
    endings = "abcdefghijklmn"
    vocabulary = make_vocabulary([" x", "y", *endings])
    constraint = All.of(*(Contains(f"xy{ending}") for ending in endings))
    assert Compiler(vocabulary).find_min_tokens(constraint) == 3 * len(endings)
