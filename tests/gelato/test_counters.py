"""Counters beside the automaton, against the automaton whose states include the counts."""

import random

import numpy as np
import pytest
import torch

from gelato import Contains, Regex, Sentences, Words
from gelato.compiler import planner
from gelato.compiler.compiler import Compiler
from gelato.compiler.planner import Mode
from gelato.constraints import All
from tests.gelato import oracle
from tests.gelato.support import compile_automaton, create_batch, create_uniform_hmm
from tests.gelato.test_automata import walk_randomly
from tests.gelato.toys import make_vocabulary

TOKENS = [" cat", " x", "s", " ", ".", ". x", " x y", "-", " Mr"]


def draw_constraint(rng):
    words, sentences = rng.randint(0, 14), rng.randint(0, 3)
    parts = [
        Words(words, words + rng.choice([2, 3, 9, 10**9])),
        Sentences(sentences, sentences + rng.choice([2, 4, 10**9])),
    ]
    extras = rng.choice([[], [Contains("cat")], [~Contains("x y")], [Regex("[^-]*-.*")]])
    return All.of(*rng.sample(parts, rng.randint(1, 2)), *extras)


@pytest.mark.parametrize("seed", range(40))
def test_counters_allow_the_same_tokens_as_expanded_counts(seed, monkeypatch):
    rng = random.Random(seed)
    vocabulary = make_vocabulary(rng.sample(TOKENS[:-3], 6) + rng.sample(TOKENS[-3:], 2))
    constraint, budget = draw_constraint(rng), rng.randint(10, 22)
    mode = rng.choice([Mode.NATURAL, Mode.EXACT, Mode.FIRST_SENTENCE])
    monkeypatch.setattr(planner, "_MAX_EXPANDED_COUNTS", {Words: -2, Sentences: -2})
    counted = compile_automaton(constraint, vocabulary, mode)
    monkeypatch.setattr(planner.Planner, "_choose_counted_parts", lambda *_: {})
    expanded = compile_automaton(constraint, vocabulary, mode)
    assert counted.start_distance == expanded.start_distance
    batches = [
        create_batch(each, create_uniform_hmm(vocabulary), budget) for each in (counted, expanded)
    ]
    generator = torch.Generator().manual_seed(seed)
    for batch in batches:
        batch.select_rows([0] * 16)
    for _ in range(budget):
        log_probs = torch.zeros(16, len(vocabulary))
        actual, expected = (batch.score(log_probs).values.isfinite() for batch in batches)
        assert torch.equal(actual, expected), constraint
        tokens = (torch.rand(expected.shape, generator=generator) * expected).argmax(1)
        for batch in batches:
            batch.advance(tokens)


def test_long_texts_hold_at_the_tightest_budget():
    case = oracle.both(
        oracle.both(oracle.words(90, 95), oracle.sentences(7, 9)), oracle.contains("cat")
    )
    compiler = Compiler(make_vocabulary([" cat", " x", "s", " ", "."]))
    assert compiler.find_min_tokens(case.constraint) == 90 + 7
    for budget in 97, 140:
        automaton = compiler.select_automaton(case.constraint, budget)
        assert all(case.check(text) for text in walk_randomly(automaton, budget, seed=0))


def test_size_does_not_grow_with_the_word_count():
    vocabulary = make_vocabulary(TOKENS[:5])
    automata = [
        compile_automaton(Contains("cat") & Words(low, 2 * low) & Sentences(8, 14), vocabulary)
        for low in (100, 3000)
    ]
    sizes = [(each.route_edges.size, each.distances.values.size) for each in automata]
    assert sizes[0] == sizes[1]
    assert np.diff([each.start_distance for each in automata]) == 2900
