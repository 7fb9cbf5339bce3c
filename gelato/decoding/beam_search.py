"""Beam search under the look-ahead."""

import heapq
import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gelato.decoding.hypotheses import Hypothesis, Search, StepInputs
from gelato.decoding.repetition import REPEAT_PENALTY

# The finished texts that are kept for reranking, if fewer are requested.
POOL_SIZE = 32
# The cost of being stopped by the budget, so that a text that ends by itself wins a close call.
TRUNCATION_PENALTY = 5.0
# A beam is dropped this far below the finished texts, plus the reward for a few more tokens.
PRUNING_MARGIN = 2.5
_PRUNING_TOKENS = 6
_CANDIDATES_PER_BEAM = 4
# A row pays this much times the log of its rank among the rows in its automaton state.
DIVERSITY_PENALTY = 1.5


class _Candidate(NamedTuple):
    total: float
    log_prob: float
    parent: int
    token: int
    is_repeat: bool
    is_overruled: bool
    state_key: tuple[int, ...]


class BeamSearch(Search):
    """Keeps the best rows, spread over the ways to meet the constraint.

    Under the Bayes rule a row scores log p(prefix) + log p(constraint | prefix). Summing the
    normalized steered probabilities instead would make a forced keyword free, however badly it
    fits. Under the geometric mean that sum is used. So it is for a prompted format, whose
    look-ahead charges nothing for the keys to come: rows that put them off would fill the beam.

    A finished text ranks by its log-probability, that of stopping there, and a reward for each
    token, without which the tersest text always wins.
    """

    def extend(self, inputs: StepInputs) -> list[Hypothesis]:
        config = self.job.request.config
        is_joint = config.steering.weight is None and not config.steering.prompted
        offers: dict[bytes, tuple[_Candidate, Hypothesis]] = {}
        get_stop_log_probs = cache(lambda: self._compute_stop_log_probs(inputs))
        for candidate in self._find_candidates(inputs, is_joint):
            parent = self.live[candidate.parent]
            parent = parent._replace(is_overruled=parent.is_overruled or candidate.is_overruled)
            if candidate.token in self._vocabulary.end_tokens:
                self._finish(parent, get_stop_log_probs()[candidate.parent])
                continue
            joint_score = parent.score + candidate.log_prob - REPEAT_PENALTY * candidate.is_repeat
            child = parent._replace(
                tokens=(*parent.tokens, candidate.token),
                log_prob=parent.log_prob + candidate.log_prob,
                score=joint_score if is_joint else candidate.total,
                parent=candidate.parent,
            )
            # Two splits of one text would only displace other texts.
            offers.setdefault(self._vocabulary.join_bytes(child.tokens), (candidate, child))
        ranked = list(offers.values())
        chosen = (ranked if config.decoding.do_sample else _diversify(ranked))[: self.job.width]
        if self.is_last_step:
            for _, child in chosen:
                self._finish(child, -TRUNCATION_PENALTY * config.decoding.scores_stopping)
            return []
        # Under the Bayes rule, the total less the row's score is the look-ahead.
        threshold = self._get_pruning_threshold()
        return [x for each, x in chosen if self._add_reward(x) + each.total - x.score >= threshold]

    def rank_finished(self) -> list[Hypothesis]:
        """Return the finished texts, best first; there may be more than were requested."""
        return self._keep_best()[: 1 if self.job.request.config.decoding.do_sample else None]

    def _find_candidates(self, inputs: StepInputs, is_joint: bool) -> list[_Candidate]:
        """Return the best next tokens of all rows, with spares for those that end or are alike."""
        config = self.job.request.config.decoding
        scores = inputs.scores.values
        per_row = (config.top_k or scores.shape[1]) if config.do_sample else 2 * self.job.width
        best, tokens = scores.topk(min(per_row, scores.shape[1]), sorted=False)
        if not is_joint:
            best -= scores.logsumexp(1, keepdim=True).nan_to_num(neginf=0)
        totals = keys = best + best.new_tensor([each.score for each in self.live])[:, None]
        if config.do_sample:
            arrivals = torch.empty_like(totals).exponential_(generator=self._generator)
            keys = totals / config.temperature - arrivals.log()
        indices = (
            keys.flatten().topk(min(_CANDIDATES_PER_BEAM * self.job.width, keys.numel())).indices
        )
        rows = indices // best.shape[1]
        tokens = tokens.take(indices)
        columns = [totals.take(indices), inputs.log_probs[rows, tokens], rows, tokens]
        columns += [inputs.repeats.contains(rows, tokens), inputs.scores.is_overruled[rows]]
        columns.append(inputs.batch.compute_state_keys(rows + inputs.first_row, tokens))
        table = torch.column_stack([column.double() for column in columns]).tolist()
        return [
            _Candidate(
                total,
                log_prob,
                int(row),
                int(token),
                bool(is_repeat),
                bool(is_overruled),
                tuple(key),
            )
            for total, log_prob, row, token, is_repeat, is_overruled, *key in table
            if total > -math.inf
        ]

    def _compute_stop_log_probs(self, inputs: StepInputs) -> list[float]:
        """Return how likely each row is to be done. At a natural end, a line break counts too."""
        if not self.job.request.config.decoding.scores_stopping:
            return [0.0] * len(self.live)
        end_tokens = self._vocabulary.end_tokens

        def sum_log_probs(tokens: list[int]) -> Tensor:
            return inputs.log_probs[:, tokens].logsumexp(1)

        with_breaks = sum_log_probs(end_tokens + self._vocabulary.line_break_tokens)
        return with_breaks.where(inputs.scores.is_closing, sum_log_probs(end_tokens)).tolist()

    def _add_reward(self, hypothesis: Hypothesis) -> float:
        config = self.job.request.config
        length = min(len(hypothesis.tokens), config.rewarded_tokens)
        return hypothesis.log_prob + config.decoding.length_reward * length

    def _finish(self, hypothesis: Hypothesis, stop_log_prob: float) -> None:
        self.finished.append(
            hypothesis._replace(score=self._add_reward(hypothesis) + stop_log_prob)
        )

    def _get_result_count(self) -> int:
        config = self.job.request.config.decoding
        return 1 if config.do_sample else config.n

    def _keep_best(self) -> list[Hypothesis]:
        """Return the best finished hypotheses with distinct texts, and drop the others."""
        ascending = sorted(self.finished, key=lambda each: each.score)
        by_text = {self._vocabulary.join_bytes(each.tokens): each for each in ascending}
        count = max(POOL_SIZE, self._get_result_count())
        self.finished = heapq.nlargest(count, by_text.values(), key=lambda each: each.score)
        return self.finished

    def _get_pruning_threshold(self) -> float:
        """Return the score under which a row will hardly displace a text that was requested."""
        best = self._keep_best()
        if len(best) < self._get_result_count():
            return -math.inf
        reward = max(0, self.job.request.config.decoding.length_reward)
        return best[self._get_result_count() - 1].score - PRUNING_MARGIN - _PRUNING_TOKENS * reward


def _diversify(ranked: list[tuple[_Candidate, Hypothesis]]) -> list[tuple[_Candidate, Hypothesis]]:
    """Reorder rows so that those in the same automaton state as a better one come later.

    The guide knows no topics, so it errs alike for all rows that lack the same keywords, and they
    would fill the beam or leave it together.
    """
    ranks: Counter[tuple[int, ...]] = Counter()
    costs = []
    for candidate, _ in ranked:
        ranks[candidate.state_key] += 1
        costs.append(DIVERSITY_PENALTY * math.log(ranks[candidate.state_key]) - candidate.total)
    return [ranked[index] for index in sorted(range(len(ranked)), key=costs.__getitem__)]
