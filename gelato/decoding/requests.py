"""Pairs constraints with prompts, and compiles each pair into a request."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gelato.compiler.compiler import Compiler
from gelato.config.defaults import ModelProfile, resolve_defaults
from gelato.config.generation import GenerationConfig, ResolvedConfig
from gelato.constraints import Constraint
from gelato.constraints.traversal import list_keywords
from gelato.errors import InvalidArgument, Unsatisfiable
from gelato.guidance.batch_state import RowSpec
from gelato.guidance.packing import Program
from gelato.integrations.transformers.language_model import LanguageModel, Messages, validate_prompt
from gelato.limits import refuse_deep_nesting
from pc_core import HMM

type Prompt = str | Messages

_MAX_CHARACTER_BYTES = 4


class Request(NamedTuple):
    """One constraint after one prompt, checked and ready to decode.

    Attributes:
        prompt: its text, without a tuned model's keywords.
        tokens: all that the model reads first.
        table_bytes: the size of its look-ahead tables.
        max_budget: the most new tokens that the model's context has room for.
    """

    prompt: str
    tokens: list[int]
    config: ResolvedConfig
    row: RowSpec
    table_bytes: int
    max_budget: int


def is_single_prompt(prompt: object) -> bool:
    """Return whether `prompt` is one text or one chat, as opposed to a list of them."""
    if not isinstance(prompt, list | tuple):
        return isinstance(prompt, str | Mapping) or not isinstance(prompt, Iterable)
    return bool(prompt) and isinstance(prompt[0], Mapping)


class RequestFactory:
    """Makes the requests of one model. Every refusal comes from here, before the model runs."""

    def __init__(
        self, language_model: LanguageModel, guide: HMM, compiler: Compiler, profile: ModelProfile
    ) -> None:
        self._language_model = language_model
        self._guide = guide
        self._compiler = compiler
        self._profile = profile

    @refuse_deep_nesting("the constraint")
    def create_requests(
        self,
        constraint: Constraint | Sequence[Constraint],
        prompt: Prompt | Sequence[Prompt],
        config: GenerationConfig,
    ) -> list[Request]:
        """Pair the constraints with the prompts; one of either serves all of the other."""
        is_shared = is_single_prompt(prompt)
        prompts = list(map(self._render_text, [prompt] if is_shared else prompt))
        constraints = _broadcast_constraints(constraint, None if is_shared else len(prompts))
        requests = []
        for each, text in zip(
            constraints, prompts * len(constraints) if is_shared else prompts, strict=True
        ):
            tokens = self._language_model.encode_prompt(self.render_prompt(each, text), 1)
            requests.append(self._compile_request(each, text, tokens, config))
        return requests

    def create_request(
        self, constraint: Constraint, prompt: Prompt, config: GenerationConfig
    ) -> Request:
        """Like `create_requests`, for exactly one constraint and one prompt."""
        if not isinstance(constraint, Constraint) or not is_single_prompt(prompt):
            raise InvalidArgument(
                "expected one constraint, such as Contains('dog'), and one prompt"
            )
        return self.create_requests(constraint, prompt, config)[0]

    @refuse_deep_nesting("the constraint")
    def create_from_tokens(
        self,
        constraint: Constraint | Sequence[Constraint],
        prompts: list[list[int]],
        config: GenerationConfig,
    ) -> list[Request]:
        """Like `create_requests`, for prompts that are already tokenized."""
        pairs = zip(_broadcast_constraints(constraint, len(prompts)), prompts, strict=True)
        return [self._compile_request(c, self._get_last_character(p), p, config) for c, p in pairs]

    def render_prompt(self, constraint: Constraint, prompt: Prompt) -> str:
        """Return what the model reads: a chat in its template, or a text after any keywords."""
        model = self._language_model
        keywords = list_keywords(constraint.source) if model.reads_keywords else []
        return (model.render_keywords(keywords) if keywords else "") + self._render_text(prompt)

    def _compile_request(
        self, constraint: Constraint, prompt: str, tokens: list[int], config: GenerationConfig
    ) -> Request:
        compiler = self._compiler
        find_min_tokens = partial(compiler.find_min_tokens, constraint, prompt, config.literal)
        resolved = resolve_defaults(
            config, constraint.source, self._profile, len(tokens), find_min_tokens
        )
        try:
            automaton = compiler.select_automaton(
                constraint, resolved.budget, prompt, config.literal
            )
        except Unsatisfiable as error:
            if error.min_tokens is None or config.max_new_tokens is not None:
                raise
            raise Unsatisfiable(
                f"{error}: the model's context of {self._profile.context_length} tokens has room "
                f"for no more after a prompt of {len(tokens)}",
                error.min_tokens,
            ) from None
        context = self._language_model.get_current_text(tokens)
        row = RowSpec(automaton, resolved.budget, context, resolved.steering)
        program = Program(automaton, resolved.budget, resolved.steering.prompted, self._guide)
        row_count = sum(int(spec.depths.sum()) for spec in program.table_specs)
        table_bytes = row_count * self._guide.initial.nbytes
        max_budget = self._profile.get_max_budget(len(tokens))
        return Request(prompt, tokens, resolved, row, table_bytes, max_budget)

    def _render_text(self, prompt: object) -> str:
        if isinstance(prompt, list | tuple) and is_single_prompt(prompt):
            return self._language_model.render_chat(prompt)
        return validate_prompt(prompt)

    def _get_last_character(self, prompt: list[int]) -> str:
        """Return "" after a special token, and U+FFFD after part of a character."""
        vocabulary = self._compiler.vocabulary
        if not vocabulary.join_bytes(prompt[-1:]):
            return ""
        return vocabulary.join_bytes(prompt[-_MAX_CHARACTER_BYTES:]).decode(errors="replace")[-1]


def _broadcast_constraints(
    constraint: Constraint | Sequence[Constraint], prompt_count: int | None
) -> list[Constraint]:
    """Return a constraint for each prompt; a `prompt_count` of None is one that they all share."""
    if isinstance(constraint, Constraint):
        return [constraint] * (1 if prompt_count is None else prompt_count)
    if not isinstance(constraint, list | tuple) or not all(
        isinstance(c, Constraint) for c in constraint
    ):
        raise InvalidArgument(f"expected a constraint, such as Contains('dog'), not {constraint!r}")
    if not constraint or prompt_count not in (None, len(constraint)):
        raise InvalidArgument(
            f"there are {len(constraint)} constraints for {prompt_count or 1} prompts"
        )
    return list(constraint)
