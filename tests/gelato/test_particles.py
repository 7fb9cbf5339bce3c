"""Sequential Monte Carlo, against the model's conditional by enumeration."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import gelato
from tests.gelato import oracle
from tests.gelato.support import enumerate_sequences
from tests.gelato.toys import make_letter_tokenizer, make_tiny_model
from tests.hmms import random_hmm

LETTERS, BUDGET = "aA .", 5
CASES = [
    oracle.both(oracle.contains("aa"), oracle.words(2, 2)),
    oracle.sentences(1, 1),
    oracle.Case(
        gelato.Regex("a+ ?|A"),
        lambda text, _: text == "A" or text.removesuffix(" ") in ("a" * n for n in range(1, 6)),
    ),
]


@pytest.fixture(scope="module")
def lm():
    tokenizer = make_letter_tokenizer(LETTERS)
    return gelato.SteeredModel(make_tiny_model(tokenizer).double(), tokenizer, random_hmm(1, 3, 5))


@torch.no_grad()
def enumerate_texts(lm, check):
    """Return the probability of each text that holds, ended by the end token or the budget."""
    texts = [s for s in enumerate_sequences(4, BUDGET) if check("".join(LETTERS[t] for t in s), "")]
    rows = torch.tensor([[4, *text, *[4] * (BUDGET - len(text))] for text in texts])
    log_probs = lm.model(rows, attention_mask=torch.ones_like(rows)).logits.log_softmax(2)
    each = log_probs[:, :-1].gather(2, rows[:, 1:, None])[..., 0]
    return {
        text: math.exp(row[: len(text) + 1].sum()) for text, row in zip(texts, each, strict=True)
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.constraint))
def test_weighted_samples_converge_to_the_conditional(lm, case):
    expected = enumerate_texts(lm, case.check)
    evidence, actual = sum(expected.values()), Counter()
    for seed in range(20):
        posterior = lm.posterior(case.constraint, particles=1024, max_new_tokens=BUDGET, seed=seed)
        assert math.exp(posterior.log_evidence) == pytest.approx(evidence, rel=0.25)
        for result, weight in zip(posterior.results, posterior.weights, strict=True):
            actual[tuple(result.token_ids)] += weight / 20
    assert actual.keys() <= expected.keys()
    assert sum(abs(actual[text] - p / evidence) for text, p in expected.items()) / 2 < 0.05


def test_the_evidence_is_unbiased_even_with_few_particles(lm):
    constraint, check = CASES[0]
    runs = [lm.posterior(constraint, "", 4, BUDGET, seed).log_evidence for seed in range(300)]
    estimates, expected = np.exp(runs), sum(enumerate_texts(lm, check).values())
    error = estimates.std() / math.sqrt(len(runs))
    assert abs(estimates.mean() - expected) < 3.5 * error < 0.3 * expected


def test_a_seed_repeats_the_particles_and_the_draws(lm):
    first, second = (lm.posterior(CASES[0].constraint, "", 16, BUDGET, seed=3) for _ in range(2))
    assert first == second
    assert first.sample(5, seed=0) == second.sample(5, seed=0)
    assert first.weights == sorted(first.weights, reverse=True)
