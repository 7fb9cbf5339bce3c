"""The base of the decoders whose rows compete, and are chosen on the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gelato.decoding.decoder import NO_FEASIBLE_TOKEN, Decoder, Job, Selection
from gelato.decoding.repetition import Repeats, RepetitionPenalty
from gelato.errors import NoFeasibleToken
from gelato.guidance.batch_state import BatchState
from gelato.guidance.scoring import Scores
from gelato.results import Result
from gelato.tokenization.vocabulary import Vocabulary
from pc_core import HMM


class Hypothesis(NamedTuple):
    """A text under way, or finished.

    Attributes:
        log_prob: under the language model.
        score: what the search has accumulated.
        parent: the row that it extends, among those of its job.
    """

    tokens: tuple[int, ...] = ()
    log_prob: float = 0.0
    score: float = 0.0
    is_overruled: bool = False
    parent: int = 0


class StepInputs(NamedTuple):
    """What one job's rows are given at a step. They start at `first_row` of `batch`."""

    log_probs: Tensor
    scores: Scores
    repeats: Repeats
    batch: BatchState
    first_row: int


class Search(ABC):
    """The hypotheses of one job: at most `job.width` live ones, and the finished ones."""

    def __init__(self, job: Job, vocabulary: Vocabulary, generator: torch.Generator) -> None:
        self.job = job
        self.live = [Hypothesis()]
        self.finished: list[Hypothesis] = []
        self._vocabulary = vocabulary
        self._generator = generator

    @property
    def is_last_step(self) -> bool:
        return len(self.live[0].tokens) + 1 == self.job.request.config.budget

    @abstractmethod
    def extend(self, inputs: StepInputs) -> list[Hypothesis]:
        """Return the next live hypotheses, and add those that end to `finished`."""

    @abstractmethod
    def rank_finished(self) -> list[Hypothesis]:
        """Return the results, best first."""


class SearchDecoder(Decoder):
    """Runs one `search_class` for each job, on one batch state."""

    def __init__(
        self,
        search_class: type[Search],
        jobs: Sequence[Job],
        guide: HMM,
        generator: torch.Generator,
    ) -> None:
        super().__init__(jobs, guide, generator)
        self._searches = [search_class(job, self.vocabulary, generator) for job in jobs]
        self._penalty = RepetitionPenalty(self.config, self.vocabulary, guide.device)
        self._history = torch.empty(len(jobs), 0, dtype=torch.long, device=guide.device)

    def step(self, log_probs: Tensor) -> Selection | None:
        scores = self._batch.score(log_probs)
        repeats = self._penalty.apply(scores.values, self._history)
        extensions = []
        start = 0
        for search in (each for each in self._searches if each.live):
            rows = slice(start, start + len(search.live))
            own_scores = Scores(*(tensor[rows] for tensor in scores))
            own_repeats = Repeats(*(tensor[rows] for tensor in repeats))
            search.live = search.extend(
                StepInputs(log_probs[rows], own_scores, own_repeats, self._batch, start)
            )
            extensions += [(start + each.parent, each.tokens[-1]) for each in search.live]
            start = rows.stop
        if not extensions:
            return None
        parents, tokens = torch.tensor(extensions, device=log_probs.device).T
        self._batch.select_rows(parents)
        self._batch.advance(tokens)
        self._history = torch.cat([self._history[parents], tokens[:, None]], 1)
        is_unchanged = [parent for parent, _ in extensions] == list(range(start))
        return Selection(tokens, None if is_unchanged else parents)

    def get_results(self) -> list[list[Result]]:
        if not all(search.finished for search in self._searches):
            raise NoFeasibleToken(NO_FEASIBLE_TOKEN)
        return [
            [
                self._create_result(
                    search.job.request, x.tokens, x.log_prob, x.is_overruled, x.score
                )
                for x in search.rank_finished()
            ]
            for search in self._searches
        ]
