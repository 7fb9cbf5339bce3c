"""Steering without a language model: the interface of a peer, and pcsteer behind it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from eval.speed.workload import TOKEN_COUNT
from gelato import Contains
from gelato.arrays import Array
from gelato.compiler.automata.alphabet import Alphabet, divide_into_regions
from gelato.compiler.automata.automaton import Automaton
from gelato.compiler.routes import Routes, refine_for_routes
from gelato.compiler.token_automaton import TokenAutomaton, build_token_automaton, multiply_parts
from gelato.guidance.batch_state import BatchState, RowSpec
from gelato.tokenization.vocabulary import Vocabulary
from pc_core import HMM
from pc_core.random import draw, make_generator

# Given a position, returns the normalized steered log-probabilities [rows, V] of its token.
# Positions come in order from 0.
type Scorer = Callable[[int], Tensor]
# Given the texts [rows, TOKEN_COUNT] and the model's logits [rows, V], computes the tables anew.
type ScorerFactory = Callable[[Tensor, Tensor], AbstractContextManager[Scorer]]


class PeerAutomaton(NamedTuple):
    """A peer's DFA, which starts in state 0 and never leaves its accepting states.

    Attributes:
        table: [states, classes].
        is_accepting: [states].
        token_classes: [V].
    """

    table: Array
    is_accepting: Array
    token_classes: Array


class Peer(Protocol):
    """Another implementation of the look-ahead, for texts of exactly TOKEN_COUNT tokens."""

    def __init__(self, hmm: HMM, tokenizer: Any) -> None: ...

    def compile_keywords(self, words: list[str]) -> tuple[PeerAutomaton, dict[str, ScorerFactory]]:
        """Return the automaton for `words`, and a factory for each setting that may be fastest."""


def encode_forms(tokenizer: Any, word: str) -> list[list[int]]:
    """Return the tokens of each inflection of `word`, after a space."""
    return [tokenizer.encode(" " + form) for form in Contains(word, inflect=True).forms]


def convert_automaton(peer: PeerAutomaton) -> TokenAutomaton:
    """Convert a peer's automaton, over tokens that are opaque and never end the text."""
    token_bytes = [str(token).encode() for token in range(len(peer.token_classes))]
    alphabet = Alphabet(Vocabulary(token_bytes, [], lambda _: []), divide_into_regions([], []))
    # No token writes the first piece, which is empty, or those of the regions, which come last.
    classes = np.pad(peer.token_classes, (1, len(alphabet.region_pieces) - 1))
    factors = [
        Automaton.create(peer.table.astype(np.int32), peer.is_accepting.astype(int), classes)
    ]
    product, components = multiply_parts(factors, {})
    routes = Routes(refine_for_routes(classes, alphabet), alphabet)
    return build_token_automaton(product, components, factors, {}, routes)


def create_logits(hmm: HMM, end_token: int, row_count: int) -> Tensor:
    """Return fixed logits [rows, V] in place of a model's: the guide's mean emissions."""
    states = torch.arange(0, hmm.states, max(1, hmm.states // 64), device=hmm.device)
    logits = hmm.emission[states].mean(0).log()
    logits[end_token] = -30  # so that every row is live at the last step
    return logits.expand(row_count, -1).contiguous()


def create_batch(hmm: HMM, automata: list[TokenAutomaton]) -> BatchState:
    batch = BatchState(hmm)
    batch.add_rows([RowSpec(automaton, TOKEN_COUNT) for automaton in automata])
    return batch


def sample_step(batch: BatchState, logits: Tensor, generator: torch.Generator) -> Tensor:
    """Score, draw from the whole vocabulary, and advance. Return the tokens [rows]."""
    scores = batch.score(logits)
    probabilities = scores.values.softmax(1).masked_fill_(~scores.is_live[:, None], 1)
    tokens = draw(probabilities, generator)[:, 0]
    batch.advance(tokens)
    return tokens


def sample_texts(hmm: HMM, automaton: TokenAutomaton, logits: Tensor) -> Tensor:
    """Return one text that `automaton` accepts for each row of `logits`, [rows, TOKEN_COUNT]."""
    batch = create_batch(hmm, [automaton] * len(logits))
    generator = make_generator(0, hmm.device)
    return torch.column_stack([sample_step(batch, logits, generator) for _ in range(TOKEN_COUNT)])


@contextmanager
def open_scorer(
    hmm: HMM, automaton: TokenAutomaton, texts: Tensor, logits: Tensor
) -> Iterator[Scorer]:
    """Our `ScorerFactory`, given its first two arguments."""
    batch = create_batch(hmm, [automaton] * len(texts))

    def score_position(position: int) -> Tensor:
        if position:
            batch.advance(texts[:, position - 1])
        return batch.score(logits).values.log_softmax(1)

    yield score_position
