"""Ragged batches of token sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pc_core.arrays import as_tensor
from pc_core.gradient_guard import require_no_gradient

MISSING = -1


@dataclass(frozen=True)
class Sequences:
    """Tokens [N, T] with MISSING where one is not observed, and past each row's length."""

    tokens: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, data: Any, lengths: Any, vocab_size: int, device: torch.device) -> "Sequences":
        """Read a matrix, a list of sequences, or a single sequence, which becomes one row."""
        if isinstance(data, list | tuple) and data and np.ndim(data[0]) == 1:
            rows = [as_tensor(row, "tokens").to("cpu", torch.float64) for row in data]
            tokens = pad_sequence(rows, batch_first=True, padding_value=MISSING)
            lengths = [len(row) for row in rows] if lengths is None else lengths
        else:
            tokens = torch.atleast_2d(as_tensor(data, "tokens"))
        require_no_gradient(tokens, "tokens")
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be [sequences, positions], not {list(tokens.shape)}")
        if tokens.is_floating_point():
            tokens = tokens.nan_to_num(MISSING)
            if (tokens != tokens.round()).any():
                raise ValueError("tokens must be whole numbers")
        tokens = tokens.long().to(device)
        count, width = tokens.shape
        lengths = torch.as_tensor([width] * count if lengths is None else lengths).long().to(device)
        if lengths.shape != (count,) or ((lengths < 0) | (lengths > width)).any():
            raise ValueError(f"lengths must be {count} numbers from 0 to {width}")
        tokens = tokens.where(torch.arange(width, device=device) < lengths[:, None], MISSING)
        outside = tokens[(tokens < MISSING) | (tokens >= vocab_size)]
        if len(outside):
            raise ValueError(
                f"token {int(outside[0])} is outside the vocabulary of {vocab_size}; "
                f"{MISSING} marks a missing one"
            )
        return cls(tokens, lengths)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor) -> "Sequences":
        return Sequences(self.tokens[rows], self.lengths[rows])

    @property
    def observed(self) -> int:
        """The number of tokens that are not missing."""
        return int((self.tokens != MISSING).sum())

    def require_transitions(self, name: str) -> None:
        """Raise if several sequences all have one token, as a column vector [T, 1] gives."""
        if len(self) > 1 and self.tokens.shape[1] == 1:
            raise ValueError(
                f"{name} has shape [{len(self)}, 1], which is {len(self)} sequences of one token "
                f"and has no transitions; pass one sequence with shape [{len(self)}]"
            )

    def packed(self, max_rows: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield groups of rows, longest first, each with its tokens position by position.

        Rows that have ended drop off the end of those vectors, so padding costs nothing.
        """
        order = self.lengths.argsort(descending=True, stable=True)
        for rows in order[self.lengths[order] > 0].split(max_rows):
            if len(rows):
                lengths = self.lengths[rows].cpu()
                sizes = (torch.arange(int(lengths[0]))[:, None] < lengths).sum(1).tolist()
                columns = self.tokens[rows].T.contiguous()
                yield rows, [columns[position, :size] for position, size in enumerate(sizes)]
