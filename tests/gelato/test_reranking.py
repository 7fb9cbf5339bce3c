"""Diversity in beam search, and the reranking of finished hypotheses."""

import math
import random
from collections import Counter

import pytest
import torch

import gelato
from gelato import Contains
from gelato.decoding.rerank import compute_agreement
from pc_core import HMM
from tests.gelato.test_generate import compute_model_log_prob
from tests.gelato.toys import make_letter_tokenizer, make_tiny_model


def count_ngrams(text, n):
    return Counter(zip(*(text.split()[offset:] for offset in range(n)), strict=False))


def compute_precision(text, reference):
    """Clipped n-gram matches, pair by pair."""
    matched = 0
    total = 0
    for n, weight in enumerate((1, 1.6, 2.6, 4), 1):
        counts = count_ngrams(text, n)
        matched += weight * (counts & count_ngrams(reference, n)).total()
        total += weight * counts.total()
    return matched / total if total else 0


@pytest.mark.parametrize("seed", range(10))
def test_agreement_is_the_expected_precision(seed):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices("abc", k=rng.randint(0, 9))) for _ in range(8)]
    log_probs = [rng.uniform(-3, 0) for _ in texts]
    weights = [math.exp(x) / sum(map(math.exp, log_probs)) for x in log_probs]
    expected = [
        sum(
            weight * compute_precision(text, other)
            for weight, other in zip(weights, texts, strict=True)
        )
        for text in texts
    ]
    assert compute_agreement(texts, [x - 2000 for x in log_probs]) == pytest.approx(expected)


def test_the_consensus_text_outranks_a_more_probable_outlier(toy):
    texts = ["odd one out here", *(f"the cat sat on {end}" for end in ("a", "b", "c"))]
    results = [gelato.Result(text, [0], -1.0 - 0.1 * i) for i, text in enumerate(texts)]
    assert toy.rerank(results)[0].text == "the cat sat on a"
    assert toy.rerank([]) == []


@pytest.mark.parametrize("prompt", ["", "The cat"])
def test_reranking_uses_the_geometric_mean_of_both_models(toy, toy_directory, tmp_path, prompt):
    reranker = gelato.SteeredModel(make_tiny_model(toy.tokenizer, seed=1), toy.tokenizer, toy.guide)
    reranker.model.save_pretrained(tmp_path)
    toy.tokenizer.save_pretrained(tmp_path)
    lm = gelato.load(toy_directory, guide=toy.guide, reranker=tmp_path, device="cpu")
    results = lm.generate(Contains("dog"), prompt, None, 6, rerank=False)
    assert len(results) > 8
    assert [result.score for result in results] == sorted(
        (result.score for result in results), reverse=True
    )
    results.append(gelato.Result("", [], 0.0, results[0].score - 40))
    scores = [
        result.score
        + (compute_model_log_prob(reranker, prompt, result.token_ids) - result.log_prob) / 2
        for result in results
    ]
    texts = [result.text for result in results]
    agreements = dict(zip(texts, compute_agreement(texts, scores), strict=True))
    order = [agreements[result.text] for result in lm.rerank(results, prompt)]
    assert order == pytest.approx(sorted(order, reverse=True), abs=1e-4)
    assert lm.generate(Contains("dog"), prompt, 1, 6) == lm.rerank(results[:-1], prompt)[:1]


@pytest.mark.parametrize("has_diversity_penalty", [True, False])
def test_the_diversity_penalty_keeps_underestimated_hypotheses(has_diversity_penalty, monkeypatch):
    """The best text has "x" last, but the guide underestimates the probability of a late "x"."""
    if not has_diversity_penalty:
        monkeypatch.setattr("gelato.decoding.beam_search.DIVERSITY_PENALTY", 0)
    tokenizer = make_letter_tokenizer(" ,;-x")
    model = make_tiny_model(tokenizer)
    early = [0.3, 0.2, 0.2, 0.2, 0.1, 0]
    late = [0.02, 0.02, 0.02, 0.02, 0.92, 0]
    steps = iter([early, early, late])

    def replace_logits(_module, _inputs, logits):
        return torch.tensor(next(steps)).clamp(min=1e-30).log().expand_as(logits)

    model.lm_head.register_forward_hook(replace_logits)
    guide = HMM([1.0], [[1.0]], [[0.225] * 4 + [0.1, 0.0]])
    lm = gelato.SteeredModel(model, tokenizer, guide)
    assert (
        lm.generate(Contains("x"), max_new_tokens=3, num_beams=5)[0].text == "  x"
    ) == has_diversity_penalty
