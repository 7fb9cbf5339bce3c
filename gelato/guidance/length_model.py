"""What the counters add to the look-ahead: a horizon, and a prior on meeting their bounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gelato.compiler.token_automaton import SENTENCES, WORDS, TokenAutomaton
from pc_core import HMM

_TOKENS_PER_WORD = 1.3
_TOKEN_DEVIATION_PER_WORD = 0.6
_WORDS_PER_SENTENCE = 18.0
_RELATIVE_SENTENCE_DEVIATION = 0.45
_UNBOUNDED = 1e6


class LengthModel:
    """Takes the tokens of a word, and the words of a sentence, as independent and Gaussian."""

    def __init__(self, automata: Sequence[TokenAutomaton], hmm: HMM) -> None:
        rows = list(map(_list_parameters, automata))
        self._parameters = torch.tensor(rows, dtype=hmm.dtype, device=hmm.device)

    def evaluate(
        self, programs: Tensor, counts: Tensor, remaining: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the horizon in tokens, and the log-probability of meeting the bounds.

        Args:
            programs: each row's program, [rows].
            counts: the counters after each edge, with any pending sentence, [rows, edges, 2].
            remaining: the tokens left after it, [rows, 1].
        """
        parameters = self._parameters[programs, :, None].unbind(1)
        low_words, high_words, low_sentences, high_sentences, sentence_length = parameters
        missing_words = (low_words - counts[..., WORDS]).clamp_(min=0)
        missing_sentences = (low_sentences - counts[..., SENTENCES]).clamp_(min=0)
        free_sentences = (high_sentences - counts[..., SENTENCES]).clamp_(min=0)
        free_words = (high_words - counts[..., WORDS]).clamp_(min=0)
        expected_words = free_words.minimum(free_sentences * sentence_length)
        horizons = (_TOKENS_PER_WORD * expected_words + 1).long().minimum(remaining)

        # The sentences left must hold the missing words, and the words left the missing sentences.
        deviation = _RELATIVE_SENTENCE_DEVIATION * sentence_length
        free_words = free_words.minimum(remaining / _TOKENS_PER_WORD)
        margins = [
            (free_sentences * sentence_length - missing_words) / deviation,
            (free_words - missing_sentences * sentence_length) / deviation,
            (remaining - _TOKENS_PER_WORD * missing_words) / _TOKEN_DEVIATION_PER_WORD,
        ]
        terms = torch.stack([free_sentences, missing_sentences, missing_words])
        log_probs = torch.special.log_ndtr(torch.stack(margins) / terms.clamp(min=1).sqrt())
        is_open = torch.stack([missing_words, missing_sentences, missing_words]) > 0
        return horizons, (log_probs * is_open).sum(0)


def _list_parameters(automaton: TokenAutomaton) -> list[float]:
    if not automaton.vocabulary.end_tokens:  # its counter counts tokens
        return [0, _UNBOUNDED, 0, _UNBOUNDED, _WORDS_PER_SENTENCE]
    low_words, high_words, low_sentences, high_sentences = (
        _UNBOUNDED if bound is None else bound for bounds in automaton.bounds for bound in bounds
    )
    # The bounds may call for longer, or shorter, sentences than usual.
    length = max(_WORDS_PER_SENTENCE, 1.1 * low_words / max(1, high_sentences))
    length = max(1, min(length, 0.9 * high_words / max(1, low_sentences)))
    return [low_words, high_words, low_sentences, high_sentences, length]
