import json
import random
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gelato import Contains, EndsWith, InOrder, Json, Sentences, Unsatisfiable, Words
from gelato.compiler.compiler import Compiler
from gelato.compiler.planner import Mode
from gelato.tokenization.vocabulary import Vocabulary
from tests.gelato import oracle
from tests.gelato.oracle import draw_case
from tests.gelato.support import (
    OTHER_BYTES,
    PARTIAL_TOKENS,
    compile_automaton,
    create_batch,
    create_uniform_hmm,
    decode_tokens,
    enumerate_sequences,
    is_accepted,
)
from tests.gelato.toys import (
    make_byte_level_tokenizer,
    make_sentencepiece_tokenizer,
    make_vocabulary,
)

TOKENS = [" cat", "cat", " c", "at", "CAT", " dog", "s", " ", "\n", ".", ". c", "+", "-c", "1"]
PHRASES = ["cat", "dog", "cat dog", "c", "c+", "+", "cats"]
NATURAL_MODES = Mode.FIRST_SENTENCE, Mode.FIRST_MATCH, Mode.NATURAL


@settings(max_examples=80)
@given(st.integers(), st.sampled_from(["", "x"]))
def test_exact_automata_accept_what_holds_and_natural_ones_no_more(seed, prompt):
    rng = random.Random(seed)
    case = draw_case(rng, PHRASES, [".", "at", "t."], 3)
    vocabulary = make_vocabulary(TOKENS)
    exact = compile_automaton(case.constraint, vocabulary, prompt=prompt)
    natural = [compile_automaton(case.constraint, vocabulary, x, prompt) for x in NATURAL_MODES]
    for _ in range(200):
        tokens = rng.choices(range(len(TOKENS)), k=rng.randint(0, 7))
        holds = case.check(decode_tokens(vocabulary, tokens), prompt)
        assert is_accepted(exact, tokens) == holds, (case.constraint, tokens)
        assert holds or not any(is_accepted(automaton, tokens) for automaton in natural)


def assert_automata_agree(constraint, check, pieces, max_length):
    vocabulary = make_vocabulary(pieces)
    exact = compile_automaton(constraint, vocabulary)
    natural = [compile_automaton(constraint, vocabulary, Mode.NATURAL)]
    rng = random.Random(0)
    accepted = naturally_accepted = 0
    for _ in range(3000):
        tokens = rng.choices(range(len(pieces)), k=rng.randint(0, max_length))
        text = decode_tokens(vocabulary, tokens)
        expected = check(text)
        assert is_accepted(exact, tokens) == constraint.holds(text) == expected, text
        is_natural = any(is_accepted(automaton, tokens) for automaton in natural)
        assert expected or not is_natural, text
        accepted += expected
        naturally_accepted += is_natural
    assert min(accepted, naturally_accepted) > 10


@pytest.mark.parametrize("bounds", [(1, 1), (2, 3)])
@pytest.mark.parametrize(
    "pieces",
    [
        [" Mr", " M", "r", "s", ".", ".", " ", " go.", '"', " The", "\n", "1"],
        [" U", ".", ".", "S", "m", " a", " A", " Th", "e", "n", " ", "\n", " et", "c."],
        ["字", "。", "字。字。", '."', '"', " él", " É", " ", "!", "Dr", ".", ")", "\n"],
    ],
    ids=["titles", "abbreviations", "closers"],
)
def test_sentence_automata_agree_with_the_oracle(pieces, bounds):
    case = oracle.sentences(*bounds)
    assert_automata_agree(case.constraint, case.check, list(dict.fromkeys(pieces)), 9)


@pytest.mark.parametrize("negated", [False, True])
def test_keyword_automata_ignore_typography_and_normalization(negated):
    def check(text):
        plain = unicodedata.normalize("NFKC", text).replace("\u2019", "'")
        return oracle.contains("é's", "fi,").check(plain) != negated

    pieces = [" ", " é", "e", "\u0301", "'s", "\u2019s", " \ufb01", " fi", ",", "字"]
    constraint = Contains("é's", "fi,")
    assert_automata_agree(~constraint if negated else constraint, check, pieces, 6)


@pytest.mark.parametrize(
    "case",
    [
        oracle.contains("cat", "t a"),
        oracle.negation(oracle.contains("cat", "t a")),
        oracle.words(2, 3),
        oracle.negation(oracle.words(0, 1)),
    ],
    ids=lambda case: repr(case.constraint),
)
def test_keywords_and_counts_read_json_escapes(case):
    pieces = ['"', "\\", "\\n", "n", "t", "cat", "ca", " ", "a", "\\u0063"]
    vocabulary = make_vocabulary(pieces)
    constraint = Json({"type": "string"}) & case.constraint
    automaton = compile_automaton(constraint, vocabulary)
    outcomes = set()
    for middle in enumerate_sequences(len(pieces) - 1, 4):
        tokens = [0, *(token + 1 for token in middle), 0]
        text = decode_tokens(vocabulary, tokens)
        try:
            expected = case.check(json.loads(text))
        except ValueError:
            expected = False
        assert constraint.holds(text) == expected, text
        actual = is_accepted(automaton, tokens)
        assert actual == expected or ("\\u" in text and expected), text
        outcomes.add(actual)
    assert outcomes == {False, True}


@settings(max_examples=60)
@given(st.integers(), st.integers(1, 3), st.booleans())
def test_a_constraint_is_refused_exactly_when_no_text_fits(seed, budget, has_end):
    case = draw_case(random.Random(seed), PHRASES, [".", "at", "t."], 3)
    vocabulary = make_vocabulary(TOKENS, has_end)
    fits = any(
        case.check(decode_tokens(vocabulary, tokens), "")
        for tokens in enumerate_sequences(len(TOKENS), budget)
        if has_end or len(tokens) == budget
    )
    try:
        Compiler(vocabulary).select_automaton(case.constraint, budget)
    except Unsatisfiable:
        assert not fits, case.constraint
    else:
        assert fits, case.constraint


@settings(max_examples=60)
@given(st.integers())
def test_walks_through_split_characters_never_stick_and_always_hold(seed):
    rng = random.Random(seed)
    case = draw_case(rng, ["é", "aé", "é é", "\u00d7"], ["é", "."], 2)
    vocabulary = make_vocabulary(
        ["a", " ", ".", *PARTIAL_TOKENS, b"\xf0", *OTHER_BYTES], seed % 4 > 0
    )
    exact = compile_automaton(case.constraint, vocabulary)
    for _ in range(200):
        tokens = rng.choices(range(3 + len(PARTIAL_TOKENS)), k=rng.randint(1, 5))
        text = decode_tokens(vocabulary, tokens)
        assert is_accepted(exact, tokens) == (text is not None and case.check(text, ""))
    try:
        automaton = Compiler(vocabulary).select_automaton(case.constraint, 7)
    except Unsatisfiable:
        return
    assert all(case.check(text, "") for text in walk_randomly(automaton, 7, seed))


def walk_randomly(automaton, budget, seed, row_count=10):
    """Return texts whose tokens are drawn uniformly from those that the batch state allows."""
    vocabulary = automaton.routes.alphabet.vocabulary
    batch = create_batch(automaton, create_uniform_hmm(vocabulary), budget)
    batch.select_rows([0] * row_count)
    generator = torch.Generator().manual_seed(seed % 2**32)
    texts = [b""] * row_count
    has_ended = torch.zeros(row_count, dtype=torch.bool)
    for _ in range(budget):
        scores = batch.score(torch.zeros(row_count, len(vocabulary)))
        is_allowed = scores.values.isfinite()
        assert torch.equal(is_allowed.any(1), ~has_ended), texts
        assert torch.equal(scores.is_live, ~has_ended)
        tokens = (torch.rand(is_allowed.shape, generator=generator) * is_allowed).argmax(1)
        for row in (~has_ended).nonzero()[:, 0].tolist():
            texts[row] += vocabulary.token_bytes[tokens[row]]
            has_ended[row] = tokens[row].item() in vocabulary.end_tokens
        batch.advance(tokens)
    return [text.decode() for text in texts]


def test_automata_are_minimal():
    vocabulary = make_vocabulary([" a", " b", " c", " x"])

    def count_states(constraint):
        return compile_automaton(constraint, vocabulary, Mode.NATURAL).factors[0].cluster_count

    # The subsets of the keywords, or the prefixes; and the start of the text, for capitals.
    assert count_states(Contains("a") & Contains("b") & Contains("c")) <= 8 + 1
    assert count_states(InOrder("a", "b", "c")) <= 4 + 1
    assert len(compile_automaton(Contains("a") | ~Contains("a"), vocabulary).factors[0]) == 1


@pytest.mark.parametrize("make", [make_byte_level_tokenizer, make_sentencepiece_tokenizer])
def test_token_bytes_agree_with_the_tokenizer(make):
    tokenizer = make()
    vocabulary = Vocabulary.from_tokenizer(tokenizer, [tokenizer.eos_token_id], len(tokenizer) + 3)
    text = "the cat a> 東京 café\n😨."
    assert vocabulary.join_bytes(tokenizer.encode(text)).decode().lstrip() == text
    assert vocabulary.join_bytes([*tokenizer.all_special_ids, len(tokenizer)]) == b""
    assert vocabulary.split_canonically(" cat") == (" cat",)


@pytest.mark.parametrize(
    ("pieces", "banned"),
    [
        ([" c", "at"], True),
        (["Cat"], True),
        ([" CAT", "."], True),
        ([" C", "a", "T", "'s"], True),
        ([" category"], False),
        ([" cat", "walk"], False),
    ],
)
def test_whole_words_under_gpt2_splits(gpt2, pieces, banned):
    tokens = [gpt2.tokenizer.encode(piece)[0] for piece in pieces]
    assert is_accepted(gpt2.compiler.select_automaton(~Contains("cat"), 8), tokens) != banned
    assert banned or not is_accepted(gpt2.compiler.select_automaton(Contains("cat"), 8), tokens)


def test_a_rare_case_variant_in_bytes_breaks_a_ban_but_meets_no_requirement(gpt2):
    tokens = [gpt2.vocabulary.token_bytes.index(bytes([b])) for b in "\u212aid".encode()]
    assert not is_accepted(gpt2.compiler.select_automaton(~Contains("kid"), 8), tokens)
    assert is_accepted(gpt2.compiler.select_automaton(~Contains("lid"), 8), tokens)
    assert not is_accepted(compile_automaton(Contains("kid"), gpt2.vocabulary), tokens)


@pytest.mark.parametrize(
    ("constraint", "budget", "message"),
    [
        (Contains("dog") & Contains("cat") & ~Contains("cat"), 32, r"'cat'\) contradicts ~Cont"),
        (Contains("dog") & Contains("cat") & Contains("cow"), 2, "at least 3 tokens.* is 2"),
        (Words(10**9), 32, r"at least \d{4,} tokens"),
        (Contains("dog", at_word=10**9), 32, r"at least \d{4,} tokens"),
        (Words(3) & Words(4), 32, "contradicts"),
        (Sentences(1) & EndsWith("x"), 32, "contradicts"),
    ],
)
def test_refusals_say_why(gpt2, constraint, budget, message):
    with pytest.raises(Unsatisfiable, match=message):
        gpt2.compiler.select_automaton(constraint, budget)
