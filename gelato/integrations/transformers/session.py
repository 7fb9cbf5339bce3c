"""Runs a causal language model one token at a time."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gelato.integrations.transformers.runner.batches import create_batch
from gelato.integrations.transformers.runner.forward import ModelRunner
from gelato.integrations.transformers.runner.strategies import select_strategy


class ModelSession:
    """Next-token logits for a batch of prompts, extended by at most `max_new_tokens` tokens.

    Each row gets the logits of a forward pass over its own tokens, in evaluation mode.

    Args:
        model: a causal language model, possibly in a PEFT or `torch.compile` wrapper.
        prompts: the token ids of each row; none is empty.
        max_new_tokens: the maximum number of calls of `advance`.

    Attributes:
        device: the device for the arguments of `advance`.

    Raises:
        UnsupportedModel: if the model's architecture cannot be run exactly.
    """

    def __init__(
        self, model: PreTrainedModel, prompts: list[list[int]], max_new_tokens: int
    ) -> None:
        runner = ModelRunner(model)
        self.device = runner.device
        self._batch = create_batch(runner, select_strategy(runner), prompts, max_new_tokens)

    @property
    def logits(self) -> Tensor:
        """The logits [rows, vocabulary] of each row's next token."""
        return self._batch.logits

    def compute_log_probs(self, vocab_size: int, dtype: torch.dtype) -> Tensor:
        """Normalize `logits` over all tokens, and return the first `vocab_size` columns."""
        return self.logits.log_softmax(1, dtype=dtype)[:, :vocab_size]

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        """Select rows, append one token to each, and update `logits`.

        Args:
            tokens: [new rows].
            rows: [new rows], the index of the row that each continues; repeats are allowed. None
                keeps all rows in order.
        """
        self._batch.advance(tokens, rows)
