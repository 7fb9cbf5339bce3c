"""Fills a gap: the look-ahead steers to the start of the suffix, and the model reads the rest."""

import re
import sys
from dataclasses import replace
from itertools import accumulate

import torch

from gelato.constraints import Constraint, EndsWith, Format, Infill, Regex
from gelato.constraints.traversal import iterate_leaves
from gelato.errors import InvalidArgument
from gelato.integrations.transformers.language_model import LanguageModel, validate_prompt
from gelato.results import Result
from gelato.tokenization.vocabulary import Vocabulary
from pc_core.random import draw

SAMPLES_PER_RESULT = 8
# The guide sees little further than this; a few Chinese words have no space to stop at.
_SUFFIX_HEAD = re.compile(r"\s*\S{0,12}(?: \S{1,12})?")
# The tokens on each side of the gap that the model reads to judge it.
_CONTEXT_TOKENS = 48


class Gap:
    """The text between `prefix` and `suffix`, which must meet `constraint`.

    Models write a space with the word after it. So a space that ends the prefix is written with the
    gap, and a suffix that starts with a word gets one; neither where `constraint` is literal.

    Attributes:
        prompt, constraint: what to generate from; the texts end with the suffix's first words.
        head_length: the tokens that those words take.

    Raises:
        InvalidArgument: if `suffix` is blank.
    """

    def __init__(
        self,
        prefix: str,
        suffix: str,
        constraint: Constraint | None,
        language_model: LanguageModel,
        vocabulary: Vocabulary,
    ) -> None:
        if not validate_prompt(suffix).strip():
            raise InvalidArgument("the suffix is blank; to continue a text, use generate")
        gap = Infill(suffix[:1], constraint).gap
        leaves = () if constraint is None else iterate_leaves(gap)
        is_literal = any(isinstance(leaf, Format | EndsWith) for leaf in leaves)
        self._leading_space = (
            " " if validate_prompt(prefix).endswith(" ") and not is_literal else ""
        )
        starts_word = re.match(r"[0-9A-Za-z\u00c0-\u052f]", suffix)
        self._trailing_space = " " if starts_word and not is_literal else ""
        if self._leading_space:
            gap &= Regex("(?s) .*")
        self._language_model = language_model
        self._vocabulary = vocabulary
        suffix = self._trailing_space + suffix
        self._head = _SUFFIX_HEAD.match(suffix)[0]  # type: ignore[index]
        self._tail_tokens = vocabulary.encode(suffix[len(self._head) :])[:_CONTEXT_TOKENS]
        self.prompt = prefix.removesuffix(self._leading_space)
        self.constraint = Infill(self._head, gap)
        self.head_length = len(vocabulary.encode(self._head))

    def select_results(
        self, candidates: list[Result], n: int, generator: torch.Generator | None
    ) -> list[Result]:
        """Return `n` gaps, chosen by how well the rest of the suffix follows each candidate.

        Args:
            generator: if given, each result is drawn from SAMPLES_PER_RESULT candidates.
        """
        log_probs = self._score_tail(candidates)
        if generator is not None:
            drawn = draw(log_probs.view(n, -1).softmax(1).to(generator.device), generator)
            chosen = [
                candidates[i * SAMPLES_PER_RESULT + j] for i, (j,) in enumerate(drawn.tolist())
            ]
        else:
            pairs = zip(candidates, log_probs.tolist(), strict=True)
            rescored = [replace(x, score=(x.score or x.log_prob) + tail) for x, tail in pairs]
            chosen = sorted(rescored, key=lambda result: -(result.score or 0))[:n]
        return list(map(self._remove_head, chosen))

    def _score_tail(self, candidates: list[Result]) -> torch.Tensor:
        """Return the log-probability of the rest of the suffix after each candidate."""
        model = self._language_model
        longest = max(len(result.token_ids) for result in candidates)
        context = model.encode_prompt(self.prompt, longest)[-_CONTEXT_TOKENS:]
        capacity = (model.context_length or sys.maxsize) - len(context) - longest
        tail = self._tail_tokens[: max(0, capacity)]
        if not tail:
            return torch.zeros(len(candidates))
        rows = model.compute_token_log_probs(
            context, [result.token_ids + tail for result in candidates]
        )
        return torch.tensor([sum(row[-len(tail) :]) for row in rows])

    def _remove_head(self, result: Result) -> Result:
        text = result.text.removesuffix(self._head)
        ends = accumulate(len(self._vocabulary.join_bytes([token])) for token in result.token_ids)
        tokens = result.token_ids[: sum(end <= len(text.encode()) for end in ends)]
        context = self._language_model.encode_prompt(self.prompt, len(tokens))
        return replace(
            result,
            text=text.removeprefix(self._leading_space) + self._trailing_space,
            token_ids=tokens,
            log_prob=self._language_model.compute_log_probs(context, [tokens])[0],
        )
