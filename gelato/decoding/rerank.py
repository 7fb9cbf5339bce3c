"""Chooses among finished texts by a second model's scores, and by what they have in common."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from gelato.integrations.transformers.language_model import LanguageModel
from gelato.results import Result

# The weight of a shared n-gram of one to four words: the longer are rarer.
_NGRAM_WEIGHTS = (1.0, 1.6, 2.6, 4.0)
_RERANKER_WEIGHT = 0.5


def rerank_texts(
    results: Sequence[Result], prompt: str, reranker: LanguageModel | None
) -> list[Result]:
    """Return `results` by decreasing agreement, each weighted by its score and `reranker`'s."""
    scores = [result.log_prob if result.score is None else result.score for result in results]
    if reranker is not None and results:
        texts = [result.token_ids for result in results]
        context = reranker.encode_prompt(prompt, max(map(len, texts)))
        log_probs = reranker.compute_log_probs(context, texts)
        scores = [
            score + _RERANKER_WEIGHT * (log_prob - result.log_prob)
            for score, log_prob, result in zip(scores, log_probs, results, strict=True)
        ]
    gains = compute_agreement([result.text for result in results], scores)
    return [results[i] for i in sorted(range(len(results)), key=lambda i: (-gains[i], -scores[i]))]


def compute_agreement(texts: Sequence[str], log_weights: Sequence[float]) -> list[float]:
    """Return how much of each text one expects to find in another, drawn by the weights.

    Taking the largest is minimum Bayes risk decoding, with the precision of n-grams as the gain.
    The likeliest text may owe its rank to one odd phrase; this one has the support of many.
    """
    weights = torch.tensor(log_weights, dtype=torch.float64).softmax(0).tolist()
    ngrams = list(map(_list_ngrams, texts))
    probabilities: dict[tuple[tuple[str, ...], int], float] = defaultdict(float)
    for weight, text_ngrams in zip(weights, ngrams, strict=True):
        for ngram in text_ngrams:
            probabilities[ngram] += weight
    gains = []
    for text_ngrams in ngrams:
        ngram_weights = [_NGRAM_WEIGHTS[len(words) - 1] for words, _ in text_ngrams]
        shared = sum(
            weight * probabilities[ngram]
            for weight, ngram in zip(ngram_weights, text_ngrams, strict=True)
        )
        gains.append(shared / sum(ngram_weights) if text_ngrams else 0.0)
    return gains


def _list_ngrams(text: str) -> list[tuple[tuple[str, ...], int]]:
    """Return the n-grams, each with the times it came before: a repeat must find a repeat."""
    words = re.findall(r"\w+|\S", text)
    counts = Counter(
        tuple(words[start : start + length])
        for length in range(1, len(_NGRAM_WEIGHTS) + 1)
        for start in range(len(words) - length + 1)
    )
    return [(ngram, index) for ngram, count in counts.items() for index in range(count)]
