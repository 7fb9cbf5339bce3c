"""The look-ahead as a logits processor for `transformers`' own `generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from gelato.arrays import Array
from gelato.errors import InvalidArgument, NoFeasibleToken
from gelato.guidance.batch_state import BatchState, RowSpec
from pc_core import HMM

# The most draft tokens that can be undone without reading the text again from its start.
_HISTORY = 32


def remove_padding(inputs: Mapping[str, Any] | Tensor) -> tuple[Tensor, list[list[int]]]:
    """Return a copy of the tokenizer's ids [prompts, width], and each row without its padding.

    Raises:
        InvalidArgument: if `inputs` are empty or padded on the right.
    """
    fields = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    tokens = torch.atleast_2d(torch.as_tensor(fields["input_ids"])).clone()
    if tokens.numel() == 0:
        raise InvalidArgument("the inputs are empty; to start from nothing, give the start token")
    mask = torch.as_tensor(fields.get("attention_mask", torch.ones_like(tokens)))
    mask = mask.view_as(tokens).bool()
    if (mask[:, :-1] & ~mask[:, 1:]).any():
        raise InvalidArgument("the inputs are padded on the right; pad them on the left")
    return tokens, [row[kept].tolist() for row, kept in zip(tokens, mask, strict=True)]


class SteeringProcessor(LogitsProcessor):
    """Returns the steered log-probabilities. `SteeredModel.processor` makes one.

    `generate` reorders and rewinds rows without notice, so each call finds every row's longest
    common prefix with the last call's. That, and the check for banned tokens, each copy a small
    tensor to the host.

    Args:
        prompts: the padded `input_ids`, [prompts, width].
        specs: one for each prompt.

    Attributes:
        max_new_tokens: the budget that `generate` must allow.
    """

    def __init__(self, prompts: Tensor, specs: Sequence[RowSpec], guide: HMM) -> None:
        self.max_new_tokens = max(spec.budget for spec in specs)
        self._prompts = prompts.cpu().numpy()
        self._specs = specs
        self._guide = guide
        self._vocabulary = specs[0].automaton.vocabulary
        self._batch = BatchState(guide, _HISTORY)
        self._batch.add_rows(specs)
        self._texts = np.empty((len(specs), 1, 0), int)  # [prompts, rows of each, tokens]
        self._ending_scores = guide.initial.new_full((guide.vocab_size,), -torch.inf)
        self._ending_scores[self._vocabulary.end_tokens or slice(None)] = 0

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer `scores` [rows, logits], given the tokens so far, [rows, length].

        Raises:
            InvalidArgument: if `input_ids` do not start with the processor's prompts.
            NoFeasibleToken: if `scores` ban every token that can meet the constraint.
        """
        size = self._guide.vocab_size
        with torch.inference_mode():
            self._follow_texts(self._extract_texts(input_ids.cpu().numpy()))
            steered = self._batch.score(scores[:, :size].to(self._ending_scores))
        values = steered.values
        # Some processors ban with the most negative finite number.
        has_token = values.amax(1) > torch.finfo(scores.dtype).min / 2
        is_live, has_token = torch.stack([steered.is_live, has_token]).cpu()
        if (is_live & ~has_token).any():
            tokens = self._texts.reshape(len(values), -1)[int((is_live & ~has_token).nonzero()[0])]
            text = self._vocabulary.join_bytes(tokens)[-60:].decode(errors="replace")
            raise NoFeasibleToken(
                "another logits processor has banned every token that can still meet the "
                f"constraint, after {text!r}"
            )
        values = values.log_softmax(1)
        if not is_live.all():
            # Rows that are finished or dead may only end; a row of -inf would crash the sampler.
            values[(~is_live).nonzero()[:, 0].to(values.device)] = self._ending_scores
        if scores.shape[1] > size:
            values = torch.nn.functional.pad(values, (0, scores.shape[1] - size), value=-torch.inf)
        return values.to(scores)

    def _extract_texts(self, input_ids: Array) -> Array:
        prompt_count, width = self._prompts.shape
        expected = self._prompts.repeat(len(input_ids) // prompt_count, 0)
        if not np.array_equal(input_ids[:, :width], expected):
            raise InvalidArgument("these are not the inputs that the processor was made for")
        shape = prompt_count, len(expected) // prompt_count, input_ids.shape[1] - width
        return input_ids[:, width:].reshape(shape).copy()

    def _follow_texts(self, texts: Array) -> None:
        """Bring the batch state to `texts` [prompts, rows of each, tokens]."""
        _, copies, length = texts.shape
        previous_length = self._texts.shape[2]
        parents, common = _match_rows(texts, self._texts)
        rewind = previous_length - common
        if rewind and rewind > self._batch.count_rewindable_tokens():
            parents = np.repeat(self._batch.add_rows(self._specs), copies)
            rewind = common = 0
        if not np.array_equal(parents, np.arange(len(self._batch))):
            self._batch.select_rows(parents.tolist())
        if rewind:
            self._batch.rewind_rows([rewind] * len(self._batch))
        new_tokens = texts[..., common:].reshape(len(self._batch), length - common)
        for tokens in torch.as_tensor(new_tokens.T, device=self._guide.device):
            self._batch.advance(tokens)
        self._texts = texts


def _match_rows(texts: Array, previous: Array) -> tuple[Array, int]:
    """Return the previous row that each row continues, and the length that all have in common.

    Both arrays are [prompts, rows of each, tokens].
    """
    prompt_count, copies, length = previous.shape
    if np.array_equal(texts[..., :length], previous):
        return np.arange(prompt_count * copies), length
    length = min(length, texts.shape[2])
    agrees = texts[:, :, None, :length] == previous[:, None, :, :length]
    prefix_lengths = np.logical_and.accumulate(agrees, axis=3).sum(3)
    parents = prefix_lengths.argmax(2) + copies * np.arange(prompt_count)[:, None]
    return parents.ravel(), int(prefix_lengths.max(2).min())
