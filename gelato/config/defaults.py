"""Every default that depends on the constraint or the model. docs/generating.md tabulates them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gelato.config.budget import add_margin, estimate_budget
from gelato.config.generation import DecodingConfig, GenerationConfig, ResolvedConfig
from gelato.config.steering import SteeringConfig
from gelato.constraints import Constraint, Format, Infill, Json, Regex, Sentences, Words
from gelato.constraints.traversal import has_part, list_keywords
from gelato.errors import ContextOverflow
from gelato.limits import MAX_NEW_TOKENS

DEFAULT_BEAM_COUNT = 16
_NO_REPEAT_NGRAM_SIZE = 3
_LENGTH_REWARD = 1.2
# A format's tokens are more predictable than prose's, and the same reward would stretch it.
_FORMAT_LENGTH_REWARD = 0.6
# Where the constraint ends the text, rewarding more tokens than this makes sentences run on.
_REWARDED_TOKENS = 32
_URGENCY = 0.7
_MAX_SHORT_SAMPLE = 16
_MAX_SHORT_SEARCH = 32


@dataclass(frozen=True)
class ModelProfile:
    """What the defaults need to know of the language model.

    Attributes:
        encode: its tokenizer.
        context_length: the positions for a prompt and its new tokens; None if unlimited.
        tuned_defaults: a tuned model's own `weight`, `length_reward` and `rerank`.
    """

    encode: Callable[[str], list[int]]
    context_length: int | None = None
    is_chat: bool = False
    has_reranker: bool = False
    tuned_defaults: Mapping[str, Any] = field(default_factory=dict)

    def get_max_budget(self, prompt_length: int) -> int:
        """Return the most new tokens after a prompt. The last is never fed back, so it is free."""
        room = (
            MAX_NEW_TOKENS
            if self.context_length is None
            else self.context_length - prompt_length + 1
        )
        return min(MAX_NEW_TOKENS, room)


def resolve_defaults(
    config: GenerationConfig,
    constraint: Constraint,
    model: ModelProfile,
    prompt_length: int,
    find_min_tokens: Callable[[], int],
) -> ResolvedConfig:
    """Fill in what `config` leaves as None.

    Args:
        prompt_length: in tokens.
        find_min_tokens: returns the length of the constraint's shortest text.

    Raises:
        ContextOverflow: if the prompt and `max_new_tokens` do not fit the model's context.
        InvalidArgument: if `weight` or `urgency` is out of range.
    """
    is_json = has_part(constraint, Json)
    is_data = has_part(constraint, Json, Regex)
    is_format = has_part(constraint, Format)
    is_pure_format = is_format and not list_keywords(constraint)
    tuned = {} if config.literal else model.tuned_defaults

    max_budget = model.get_max_budget(prompt_length)
    if (config.max_new_tokens or 1) > max_budget:
        raise ContextOverflow(
            f"a prompt of {prompt_length} tokens and {config.max_new_tokens or 1} new ones do not "
            f"fit the model's context of {model.context_length}"
        )
    budget = config.max_new_tokens or min(
        max_budget,
        max(
            estimate_budget(constraint, prompt_length, model.encode), add_margin(find_min_tokens())
        ),
    )

    # The likeliest JSON has terse values, so one result is decoded greedily.
    searches = not config.do_sample and not (is_json and is_pure_format and config.n == 1)
    beam_count = config.num_beams or (max(DEFAULT_BEAM_COUNT, config.n) if searches else 1)
    seeks_mode = beam_count > 1 or (config.num_beams is None and not config.do_sample)
    # Data may have to repeat itself, and a chat model knows when.
    avoids_repeats = seeks_mode and not (model.is_chat and is_json)

    weight = _coalesce(config.weight, tuned.get("weight"))
    is_long = budget > (_MAX_SHORT_SAMPLE if config.do_sample else _MAX_SHORT_SEARCH)
    is_urgent = is_long and (config.do_sample or beam_count > 1) and weight is None
    urgency = _coalesce(
        config.urgency, _URGENCY * (is_urgent and not (is_pure_format or config.literal))
    )
    prompted = _coalesce(config.prompted, is_json or (model.is_chat and is_data))

    reward = _FORMAT_LENGTH_REWARD if is_format else _LENGTH_REWARD
    rewarded_tokens = _REWARDED_TOKENS if has_part(constraint, Format, Sentences, Words) else budget
    if is_data and beam_count > 1:
        # Keys and punctuation would use up the reward, and leave later values empty.
        rewarded_tokens += 2 * find_min_tokens()
    reranks = _coalesce(config.rerank, tuned.get("rerank"), model.has_reranker)

    decoding = DecodingConfig(
        n=config.n,
        do_sample=config.do_sample,
        beam_count=beam_count,
        temperature=config.temperature,
        top_k=config.top_k,
        no_repeat_ngram_size=_coalesce(
            config.no_repeat_ngram_size, _NO_REPEAT_NGRAM_SIZE * avoids_repeats
        ),
        repeats_only_words=is_data,
        length_reward=_coalesce(config.length_reward, tuned.get("length_reward"), reward),
        scores_stopping=not isinstance(constraint, Infill),
        rerank=reranks and beam_count > 1 and not config.do_sample,
    )
    steering = SteeringConfig(weight, urgency, bool(prompted))
    reports_overruling = bool(prompted) and is_pure_format and weight is None
    return ResolvedConfig(budget, steering, decoding, rewarded_tokens, reports_overruling)


def _coalesce(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
