"""Converts the options of `gelato generate` into a constraint and a model for each keyword set."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gelato.constraints import (
    All,
    Constraint,
    Contains,
    EndsWith,
    InOrder,
    Json,
    Regex,
    Sentences,
    Template,
    Words,
)
from gelato.errors import InvalidArgument
from gelato.inputs import KeywordSet, normalize_nfc, read_text, read_words

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_SENTENCE_MODEL = "commongen"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_KEYWORDS_PER_SENTENCE = 10


@dataclass(frozen=True)
class GenerationTask:
    """What to generate for one keyword set.

    Attributes:
        constraint: None only for an unconstrained gap before `--suffix`.
        default_model: the model to use without `--model`.
        line_number: in the `--input` file; None for keywords on the command line.
    """

    constraint: Constraint | None
    prompt: str
    keywords: list[str]
    default_model: str
    line_number: int | None


@dataclass(frozen=True)
class ConstraintOptions:
    """The options that apply to every keyword set. Most fields are the flag of the same name.

    Attributes:
        any_of: the values of `--any`.
        is_infill, is_chat, is_posterior: whether `--suffix`, `--chat` and `--particles` are given.
    """

    ordered: bool
    inflect: bool
    any_of: list[str]
    at: list[str]
    ban: list[str]
    ban_file: Path | None
    words: str | None
    sentences: str | None
    ends_with: str | None
    regex: str | None
    schema: str | None
    template: str | None
    prompt: str
    is_infill: bool
    is_chat: bool
    is_posterior: bool

    @property
    def has_format(self) -> bool:
        """Whether a regex, a schema or a template describes the whole text."""
        return (self.regex, self.schema, self.template) != (None, None, None)

    def create_task(self, entry: KeywordSet, line_number: int | None = None) -> GenerationTask:
        """Combine `entry` with these options.

        Raises:
            UserError: if a keyword, an option or its file is invalid, or there is no constraint.
        """
        sentences = self.sentences or self._get_default_sentences(len(entry.keywords))
        counts = _create_count_constraints(self.words, sentences)
        keywords = [self._create_contains(keyword) for keyword in entry.keywords]
        required = [InOrder(*keywords)] if self.ordered and keywords else keywords
        constraints = [*required, *self._shared_constraints, *counts]
        is_explicit = required or self._shared_constraints or self.words or self.sentences
        if not self.is_infill and not (is_explicit and constraints):
            raise InvalidArgument(
                "there is no constraint: give keywords, as in `gelato generate dog park`"
            )
        prompt = self.prompt if entry.prompt is None else entry.prompt
        constraint = All.of(*constraints) if constraints else None
        model = self._get_default_model(prompt, sentences)
        return GenerationTask(constraint, prompt, entry.keywords, model, line_number)

    def _get_default_sentences(self, keyword_count: int) -> str:
        if self.words or self.ends_with or self.has_format or self.is_infill or self.is_posterior:
            return "any"
        return "1" if keyword_count <= _MAX_KEYWORDS_PER_SENTENCE else f"1-{keyword_count // 2}"

    def _get_default_model(self, prompt: str, sentences: str) -> str:
        if self.is_chat:
            return DEFAULT_CHAT_MODEL
        is_single_sentence = sentences == "1" and not (prompt or self.has_format or self.is_infill)
        return DEFAULT_SENTENCE_MODEL if is_single_sentence else DEFAULT_MODEL

    @cached_property
    def _shared_constraints(self) -> list[Constraint]:
        constraints: list[Constraint] = []
        constraints += [self._create_contains(*_split_words(value)) for value in self.any_of]
        constraints += [~self._create_contains(*_split_words(value)) for value in self.ban]
        for position, word in map(_parse_position, self.at):
            constraints.append(self._create_contains(word, at_word=position))
        if self.ban_file is not None:
            constraints.append(~self._create_contains(*read_words(self.ban_file)))
        if self.ends_with is not None:
            constraints.append(EndsWith(self.ends_with))
        if self.regex is not None:
            constraints.append(Regex(self.regex))
        if self.template is not None:
            constraints.append(Template(self.template))
        if self.schema is not None:
            is_inline = self.schema.lstrip().startswith("{")
            constraints.append(Json(self.schema if is_inline else read_text(Path(self.schema))))
        return constraints

    def _create_contains(self, *words: str, at_word: int | None = None) -> Contains:
        return Contains(*words, inflect=self.inflect, at_word=at_word)


def _split_words(value: str) -> list[str]:
    return [word for word in normalize_nfc(value).split(",") if word.strip()]


def _parse_position(value: str) -> tuple[int, str]:
    if not (match := re.fullmatch(r"(\d+):(.+)", normalize_nfc(value))):
        raise InvalidArgument(f"--at takes a position and a word, as in 2:dog, not {value!r}")
    return int(match[1]), match[2]


def _parse_range(flag: str, value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", value)):
        raise InvalidArgument(f"{flag} takes a number or a range, as in 6-12, not {value!r}")
    return int(match[1]), int(match[2] or match[1])


def _create_count_constraints(words: str | None, sentences: str) -> list[Constraint]:
    constraints: list[Constraint] = []
    if words is not None:
        constraints.append(Words(*_parse_range("--words", words)))
    if sentences != "any":
        constraints.append(Sentences(*_parse_range("--sentences", sentences)))
    return constraints
