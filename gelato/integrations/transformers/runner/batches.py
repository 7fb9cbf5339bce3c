"""Rows of tokens that are extended one token at a time."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from gelato.integrations.transformers.runner.forward import ModelRunner
from gelato.integrations.transformers.runner.kv_cache import (
    is_state_space_cache,
    preallocate_layers,
)

_PADDING_TOKEN = -1


class Strategy(NamedTuple):
    """The optimisations that a model may be run with.

    Attributes:
        use_cache: pass only the newest token and the cache, rather than the whole text.
        pass_position_ids: count positions from 0, rather than leave them to the model.
        pad_prompts: run prompts of different lengths in one call, padded on the left.
        is_causal: score a whole text in one call, since later tokens do not change earlier logits.
    """

    use_cache: bool = False
    pass_position_ids: bool = False
    pad_prompts: bool = False
    is_causal: bool = False


class PaddedBatch:
    """Rows that share each model call. `logits` [rows, vocabulary] are for their next tokens."""

    def __init__(
        self, runner: ModelRunner, strategy: Strategy, prompts: list[list[int]], max_new_tokens: int
    ) -> None:
        self._runner = runner
        self._strategy = strategy
        self._prompt_length = max(map(len, prompts))
        self._max_length = self._prompt_length + max_new_tokens
        padded = [
            [_PADDING_TOKEN] * (self._prompt_length - len(prompt)) + prompt for prompt in prompts
        ]
        self._tokens = torch.tensor(padded, device=runner.device)
        self._prefill()

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        """See `ModelSession.advance`."""
        if rows is not None:
            self._select_rows(rows)
        length = self._tokens.shape[1]
        self._tokens = torch.cat([self._tokens, tokens[:, None]], 1)
        if self._runner.crosses_rope_switch(length, length + 1):  # the cached keys are stale
            self._prefill()
        else:
            self._compute_logits()

    def _prefill(self) -> None:
        self._cache: Cache | None = None
        self._compute_logits()
        self._layers = preallocate_layers(self._cache, self._max_length - self._tokens.shape[1])

    def _select_rows(self, rows: Tensor) -> None:
        prompts = self._tokens[:, : self._prompt_length]
        # Beams of one prompt are reordered without copying the prompt's part of the cache.
        has_same_prompts = torch.equal(prompts[rows], prompts[: len(rows)])
        for layer in self._layers:
            layer.fixed_length = self._prompt_length if has_same_prompts else 0
        self._tokens = self._tokens[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def _compute_logits(self) -> None:
        mask = (self._tokens != _PADDING_TOKEN).long()
        uncached = slice(None) if self._cache is None else slice(-1, None)
        inputs = {"input_ids": self._tokens[:, uncached].clamp(min=0)}
        if self._cache is not None:
            inputs[self._runner.cache_name] = self._cache
        if self._strategy.pass_position_ids:
            inputs["position_ids"] = (mask.cumsum(1)[:, uncached] - 1).clamp(min=0)
        if not is_state_space_cache(self._cache):
            inputs["attention_mask"] = mask
        use_cache = self._strategy.use_cache
        output = self._runner.call_model(use_cache=use_cache, logits_to_keep=1, **inputs)
        cache = output.get(self._runner.cache_name)
        self._cache = cache if use_cache and isinstance(cache, Cache) else None
        self.logits: Tensor = output.logits[:, -1]


class GroupedBatch:
    """Has the interface of `PaddedBatch`, but makes one unpadded call for each prompt length."""

    def __init__(
        self, runner: ModelRunner, strategy: Strategy, prompts: list[list[int]], max_new_tokens: int
    ) -> None:
        self._prompt_lengths = [len(prompt) for prompt in prompts]
        self._groups: dict[int, PaddedBatch] = {}
        self._row_indices = self._group_rows()
        logits = []
        for length, indices in self._row_indices.items():
            group = PaddedBatch(runner, strategy, [prompts[i] for i in indices], max_new_tokens)
            self._groups[length] = group
            logits.append(group.logits.clone())  # the output layer may reuse its buffer
        self._merge_logits(logits)

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        """See `ModelSession.advance`."""
        parents = list(range(len(tokens))) if rows is None else rows.tolist()
        index_in_group = {
            row: index for group in self._row_indices.values() for index, row in enumerate(group)
        }
        self._prompt_lengths = [self._prompt_lengths[parent] for parent in parents]
        self._row_indices = self._group_rows()
        self._groups = {length: self._groups[length] for length in self._row_indices}
        logits = []
        for length, indices in self._row_indices.items():
            group = self._groups[length]
            group_rows = [index_in_group[parents[index]] for index in indices]
            group.advance(tokens[indices], None if rows is None else rows.new_tensor(group_rows))
            logits.append(group.logits.clone())
        self._merge_logits(logits)

    def _group_rows(self) -> dict[int, list[int]]:
        row_indices = defaultdict(list)
        for index, length in enumerate(self._prompt_lengths):
            row_indices[length].append(index)
        return row_indices

    def _merge_logits(self, logits: list[Tensor]) -> None:
        order = torch.tensor([row for group in self._row_indices.values() for row in group])
        self.logits: Tensor = torch.cat(logits)[order.argsort()]


def create_batch(
    runner: ModelRunner, strategy: Strategy, prompts: list[list[int]], max_new_tokens: int
) -> PaddedBatch | GroupedBatch:
    """Run `prompts`, padded if that does not change their logits within `max_new_tokens` steps."""
    min_length = min(map(len, prompts))
    max_length = max(map(len, prompts))
    # LongRoPE chooses its frequencies by the longest row of a call.
    spans_rope_switch = runner.crosses_rope_switch(min_length, max_length + max_new_tokens)
    if min_length == max_length or (strategy.pad_prompts and not spans_rope_switch):
        return PaddedBatch(runner, strategy, prompts, max_new_tokens)
    return GroupedBatch(runner, strategy, prompts, max_new_tokens)
