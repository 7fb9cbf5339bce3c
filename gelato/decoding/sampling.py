"""Greedy decoding and sampling, in which each row is a text of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gelato.decoding.decoder import NO_FEASIBLE_TOKEN, Decoder, Job, Selection
from gelato.decoding.repetition import RepetitionPenalty
from gelato.errors import NoFeasibleToken
from gelato.results import Result
from pc_core import HMM
from pc_core.random import draw

# On an accelerator, the host learns which rows have ended once in this many steps.
SYNC_INTERVAL = 16


class _Texts(NamedTuple):
    """One entry for each row. A row that has ended writes on until it is collected."""

    tokens: Tensor  # [rows, steps]
    lengths: Tensor
    log_probs: Tensor
    is_open: Tensor
    is_overruled: Tensor
    is_stuck: Tensor


class SamplingDecoder(Decoder):
    """A step never waits for the device, except to collect the rows that have ended."""

    def __init__(self, jobs: Sequence[Job], guide: HMM, generator: torch.Generator) -> None:
        super().__init__(jobs, guide, generator)
        device = guide.device
        self._penalty = RepetitionPenalty(self.config, self.vocabulary, device)
        self._end_tokens = torch.tensor(self.vocabulary.end_tokens, dtype=torch.long, device=device)
        self._row_jobs = [index for index, job in enumerate(jobs) for _ in range(job.width)]
        self._open_rows = list(range(len(self._row_jobs)))
        self._results: dict[int, Result] = {}
        self._budgets = {job.request.config.budget for job in jobs}
        lengths = torch.zeros(len(self._row_jobs), dtype=torch.long, device=device)
        flags = lengths.bool()
        log_probs = lengths.to(torch.float64)
        self._texts = _Texts(
            lengths.new_empty(len(lengths), 0), lengths, log_probs, ~flags, flags, flags
        )

    def step(self, log_probs: Tensor) -> Selection | None:
        scores = self._batch.score(log_probs)
        values, is_overruled = scores.values, scores.is_overruled
        texts = self._texts
        parents = None
        if len(texts.tokens) > len(log_probs):
            # All samples of a job share the empty text, so its prompt is run once.
            parents = torch.tensor(self._row_jobs, device=log_probs.device)
            self._batch.select_rows(parents)
            values, is_overruled, log_probs = (
                values[parents],
                is_overruled[parents],
                log_probs[parents],
            )
        self._penalty.apply(values, texts.tokens)
        tokens, is_stuck = self._choose_tokens(values)
        continues = texts.is_open & ~(tokens == self._end_tokens).any(1)
        self._texts = _Texts(
            torch.cat([texts.tokens, tokens], 1),
            texts.lengths + continues,
            texts.log_probs + log_probs.gather(1, tokens)[:, 0].where(continues, 0),
            continues,
            texts.is_overruled | (is_overruled & texts.is_open),
            texts.is_stuck | (is_stuck & texts.is_open),
        )
        step_count = self._texts.tokens.shape[1]
        if tokens.is_cpu or step_count % SYNC_INTERVAL == 0 or step_count in self._budgets:
            if (kept := self.collect_finished_rows()) is not None:
                parents = kept if parents is None else parents[kept]
            if not self._open_rows:
                return None
        self._batch.advance(self._texts.tokens[:, -1])
        return Selection(self._texts.tokens[:, -1], parents)

    def get_results(self) -> list[list[Result]]:
        results: list[list[Result]] = [[] for _ in self.jobs]
        for row, job in enumerate(self._row_jobs):
            results[job].append(self._results[row])
        return results

    def get_first_tokens(self) -> tuple[list[int], bool]:
        """Return the tokens of the first row so far, and whether it may continue."""
        if 0 in self._results:
            return self._results[0].token_ids, False
        texts = self._texts
        length, is_open, is_stuck, *tokens = torch.column_stack(
            [texts.lengths, texts.is_open, texts.is_stuck, texts.tokens]
        )[0].tolist()
        if is_stuck:
            raise NoFeasibleToken(NO_FEASIBLE_TOKEN)
        return tokens[:length], bool(is_open)

    def collect_finished_rows(self) -> Tensor | None:
        """Move any rows that have ended to the results, and then return the others' indices."""
        texts = self._texts
        columns = [
            texts.lengths,
            texts.log_probs,
            texts.is_open,
            texts.is_overruled,
            texts.is_stuck,
        ]
        states = torch.column_stack(columns).tolist()
        if any(is_stuck for *_, is_stuck in states):
            raise NoFeasibleToken(NO_FEASIBLE_TOKEN)
        requests = [self.jobs[self._row_jobs[row]].request for row in self._open_rows]
        pairs = enumerate(zip(states, requests, strict=True))
        kept = [i for i, (state, request) in pairs if state[2] and state[0] < request.config.budget]
        if len(kept) == len(states):
            return None
        tokens = texts.tokens.tolist()
        for index in set(range(len(states))).difference(kept):
            length, log_prob, _, is_overruled, _ = states[index]
            result = self._create_result(
                requests[index], tokens[index][: int(length)], log_prob, bool(is_overruled)
            )
            self._results[self._open_rows[index]] = result
        indices = torch.tensor(kept, dtype=torch.long, device=texts.tokens.device)
        self._open_rows = [self._open_rows[index] for index in kept]
        self._texts = _Texts(*(tensor[indices] for tensor in texts))
        self._batch.select_rows(indices)
        return indices

    def _choose_tokens(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return a token for each row [rows, 1], and whether all of its scores were -inf."""
        config = self.config
        if not config.do_sample:
            best, tokens = scores.max(1, keepdim=True)
            return tokens, best[:, 0].isneginf()
        candidates = None
        if 0 < config.top_k < scores.shape[1]:
            scores, candidates = scores.topk(config.top_k)
        is_stuck = scores.amax(1).isneginf()
        probabilities = (scores / config.temperature).softmax(1).masked_fill_(is_stuck[:, None], 1)
        drawn = draw(probabilities, self._generator)
        return drawn if candidates is None else candidates.gather(1, drawn), is_stuck
