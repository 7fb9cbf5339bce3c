"""The models, guides and constraints that the text benchmarks share."""

import random
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

import gelato
from gelato import Constraint, Contains
from gelato.constraints import All
from gelato.integrations.transformers.lora import BUNDLED
from gelato.tokenization.vocabulary import Vocabulary
from pc_core import HMM, SparseRankOne

MODEL = "openai-community/gpt2"
BEAM_COUNT = 16
TOKEN_COUNT = 32
KEYWORD_SETS = [
    ["field", "stand", "look"],
    ["kid", "room", "dance", "jump"],
    ["climb", "wall", "rope", "hold", "foot"],
]
NOUNS = """teacher ocean lantern market violin storm pencil harbor dinner engine forest ticket
blanket soldier mirror cheese airport rabbit castle umbrella""".split()  # noqa: SIM905


class ModelSpec(NamedTuple):
    """The language model that is timed, and its guide."""

    model: str = MODEL
    guide: str | None = None

    def load_model(self, device: torch.device) -> gelato.SteeredModel:
        return gelato.load(self.model, guide=self.guide, device=device)

    def load_vocabulary(self) -> tuple[Any, Vocabulary]:
        """Return the tokenizer and its vocabulary."""
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        end_tokens = [tokenizer.eos_token_id]
        return tokenizer, Vocabulary.from_tokenizer(tokenizer, end_tokens, len(tokenizer))


def require_keywords(words: Iterable[str], inflect: bool = True) -> Constraint:
    return All.of(*(Contains(word, inflect=inflect) for word in words))


def list_words(vocabulary: Vocabulary) -> list[str]:
    """Return the lowercase words of 4 to 8 letters that are one token, in the tokens' order."""
    matches = (re.fullmatch(b" ([a-z]{4,8})", token) for token in vocabulary.token_bytes)
    return [match[1].decode() for match in matches if match]


def sample_keyword_sets(vocabulary: Vocabulary, set_count: int) -> list[list[str]]:
    """Return sets of 3 words of the vocabulary; no word is in two sets."""
    words = random.Random(0).sample(list_words(vocabulary), 3 * set_count)
    return [words[index::set_count] for index in range(set_count)]


def load_bundled_guide(device: torch.device) -> HMM:
    return HMM.load(BUNDLED / "gpt2", device)


def replicate_states(guide: HMM, state_count: int) -> HMM:
    """Return the same distribution with each state copied; the entries grow in proportion."""
    copy_count, remainder = divmod(state_count, guide.states)
    if remainder or not copy_count:
        raise ValueError(f"state_count is {state_count}; expected a multiple of {guide.states}")

    def replicate_matrix(matrix: object, is_square: bool) -> SparseRankOne:
        assert isinstance(matrix, SparseRankOne)
        copies = torch.arange(copy_count, device=guide.device)[:, None]
        rows = matrix.rows + copies * guide.states
        columns = matrix.columns.expand(copy_count, -1)
        column_weights = matrix.column_weights
        if is_square:
            columns = columns + (copies + matrix.rows + columns) % copy_count * guide.states
            column_weights = column_weights.repeat(copy_count) / copy_count
        values = matrix.values.repeat(copy_count)
        row_weights = matrix.row_weights.repeat(copy_count)
        return SparseRankOne(rows.flatten(), columns.flatten(), values, row_weights, column_weights)

    return HMM(
        guide.initial.repeat(copy_count) / copy_count,
        replicate_matrix(guide.transition, is_square=True),
        replicate_matrix(guide.emission, is_square=False),
    )
