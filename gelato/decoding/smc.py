"""Sequential Monte Carlo, twisted by the look-ahead."""

import math
from collections import Counter

import numpy as np
import torch

from gelato.decoding.hypotheses import Hypothesis, Search, StepInputs
from gelato.results import Posterior, Result
from pc_core.random import draw


class ParticleSearch(Search):
    """Draws its particles anew at each token, from all the ways to extend the last ones.

    A row's score is its log weight for the model alone. Times the look-ahead, that is its
    probability of being drawn; the look-ahead is divided out again, so its errors add variance and
    no bias. Particles with the same tokens share a row.
    """

    def extend(self, inputs: StepInputs) -> list[Hypothesis]:
        scores = inputs.scores.values
        width = self.job.width
        log_weights = scores.new_tensor([each.score for each in self.live], dtype=torch.float64)
        masses = log_weights + scores.logsumexp(1)
        if masses.max().isneginf():
            return []
        # Systematic resampling keeps each row as often as its share, give or take one.
        cumulative = masses.softmax(0).cpu().cumsum(0)
        offset = float(torch.rand(1, generator=self._generator, device=self._generator.device))
        quantiles = (torch.arange(width, dtype=torch.float64) + 1 - offset) / width
        parents = torch.searchsorted(cumulative / cumulative[-1], quantiles).to(scores.device)
        tokens = draw(scores.softmax(1)[parents], self._generator)[:, 0]
        log_probs = inputs.log_probs[parents, tokens]
        weights = masses.logsumexp(0) - (scores[parents, tokens] - log_probs)
        columns = parents.tolist(), tokens.tolist(), log_probs.tolist(), weights.tolist()
        children: list[Hypothesis] = []
        for (row, token, log_prob, weight), count in Counter(zip(*columns, strict=True)).items():
            parent = self.live[row]._replace(score=weight + math.log(count / width), parent=row)
            if token in self._vocabulary.end_tokens:
                self.finished.append(parent)
                continue
            child = parent._replace(
                tokens=(*parent.tokens, token), log_prob=parent.log_prob + log_prob
            )
            (self.finished if self.is_last_step else children).append(child)
        return children

    def rank_finished(self) -> list[Hypothesis]:
        """Return the finished texts by decreasing weight, each with its log weight as its score."""
        by_tokens: dict[tuple[int, ...], Hypothesis] = {}
        for each in self.finished:
            # Several end tokens may each end one text.
            if earlier := by_tokens.get(each.tokens):
                each = each._replace(score=float(np.logaddexp(each.score, earlier.score)))
            by_tokens[each.tokens] = each
        return sorted(by_tokens.values(), key=lambda each: -each.score)


def create_posterior(results: list[Result]) -> Posterior:
    """Normalize the results of a `ParticleSearch`."""
    scores = torch.tensor([result.score for result in results], dtype=torch.float64)
    return Posterior(results, scores.softmax(0).tolist(), float(scores.logsumexp(0)))
