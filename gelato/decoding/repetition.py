"""The penalty for writing a run of tokens twice."""

from typing import NamedTuple

import torch
from torch import Tensor

from gelato.config.generation import DecodingConfig
from gelato.tokenization.vocabulary import Vocabulary

# Large enough to lose to any new text, but finite: a constraint may call for a repeat.
REPEAT_PENALTY = 30.0


class Repeats(NamedTuple):
    """Each row's earlier tokens [rows, K], and whether each would now complete a repeated run."""

    tokens: Tensor
    is_repeat: Tensor

    def contains(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Return whether each of `tokens` [N] is a repeat in its row."""
        return ((self.tokens[rows] == tokens[:, None]) & self.is_repeat[rows]).any(1)


class RepetitionPenalty:
    """Applies `config.no_repeat_ngram_size`, without waiting for the device."""

    def __init__(
        self, config: DecodingConfig, vocabulary: Vocabulary, device: torch.device
    ) -> None:
        self._size = config.no_repeat_ngram_size
        self._is_word = None
        if self._size and config.repeats_only_words:
            self._is_word = torch.as_tensor(vocabulary.is_word, device=device)

    def apply(self, scores: Tensor, history: Tensor) -> Repeats:
        """Lower `scores` [rows, V] in place, given the tokens written so far, [rows, T]."""
        if not 0 < self._size <= history.shape[1]:
            return Repeats(history[:, :0], history[:, :0].bool())
        runs = history.unfold(1, self._size, 1)
        context = history[:, None, history.shape[1] - self._size + 1 :]
        is_repeat = (runs[..., :-1] == context).all(2)
        if self._is_word is not None:
            is_repeat &= self._is_word[runs].all(2)
        tokens = runs[..., -1]
        scores.scatter_reduce_(
            1, tokens, scores.gather(1, tokens) - REPEAT_PENALTY * is_repeat, "amin"
        )
        return Repeats(tokens, is_repeat)
