"""The per-row tensors of a batch state."""

from typing import NamedTuple

from torch import Tensor

# The columns of `Rows.cursors`.
STATE, WORD_COUNT, SENTENCE_COUNT, NODE, LAZY_STATE, POSITION = range(6)
CURSOR_WIDTH = POSITION + 1
COUNTS = slice(WORD_COUNT, SENTENCE_COUNT + 1)


class Rows(NamedTuple):
    """Each tensor has one entry for each row along its first dimension.

    Attributes:
        programs: the index of the row's program.
        budgets: its `max_new_tokens`.
        guide_weights: the guide's exponent in the geometric mean; 0 under the Bayes rule.
        lookahead_weights: the look-ahead's exponent at the first token.
        urgencies: as in `SteeringConfig`.
        cursors: [rows, CURSOR_WIDTH]. The automaton's state and counters, the node of the UTF-8
            decoder, the state of any `LazyProduct`, and the number of tokens written.
        beliefs: the distribution of the hidden state that emits the next token, [rows, H].
    """

    programs: Tensor
    budgets: Tensor
    guide_weights: Tensor
    lookahead_weights: Tensor
    urgencies: Tensor
    cursors: Tensor
    beliefs: Tensor
