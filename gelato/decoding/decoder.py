"""What all decoding algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gelato.decoding.requests import Request
from gelato.guidance.batch_state import BatchState
from gelato.results import Result
from pc_core import HMM

NO_FEASIBLE_TOKEN = "the model gives probability 0 to every token that can meet the constraint"


class Job(NamedTuple):
    """A request, and the number of rows that decode it: samples, beams or particles."""

    request: Request
    width: int


class Selection(NamedTuple):
    """The next token of each row, and the row that it extends; None keeps the rows as they are."""

    tokens: Tensor
    parents: Tensor | None


class Decoder(ABC):
    """Decodes several jobs that have the same `DecodingConfig`. Each starts as one row.

    Args:
        generator: the source of randomness, on the guide's device.
    """

    def __init__(self, jobs: Sequence[Job], guide: HMM, generator: torch.Generator) -> None:
        self.jobs = jobs
        self.guide = guide
        self.config = jobs[0].request.config.decoding
        self.vocabulary = jobs[0].request.row.automaton.vocabulary
        self._generator = generator
        self._batch = BatchState(guide)
        self._batch.add_rows([job.request.row for job in jobs])

    @abstractmethod
    def step(self, log_probs: Tensor) -> Selection | None:
        """Extend the rows, given the model's `log_probs` [rows, V]; return None if all have ended.

        Raises:
            NoFeasibleToken: if the model rules out every token that the constraint allows.
        """

    @abstractmethod
    def get_results(self) -> list[list[Result]]:
        """Return the finished texts of each job."""

    def _create_result(
        self,
        request: Request,
        tokens: Sequence[int],
        log_prob: float,
        is_overruled: bool,
        score: float | None = None,
    ) -> Result:
        config = request.config
        is_cut = len(tokens) == config.budget or (is_overruled and config.reports_overruling)
        text = self.vocabulary.join_bytes(tokens).decode()
        return Result(
            text, list(tokens), log_prob, score, finish_reason="length" if is_cut else "eos"
        )
