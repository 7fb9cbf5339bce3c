"""Helpers that compile constraints for toy vocabularies, and run their automata."""

import itertools

import numpy as np
import torch

from gelato.compiler.compiled import VariantKey
from gelato.compiler.compiler import Compiler
from gelato.compiler.planner import Mode
from gelato.config.steering import SteeringConfig
from gelato.guidance.batch_state import BatchState, RowSpec
from pc_core import HMM

# é is C3 A9 and É is C3 89; C3 97 is a sign, and E2 80 83 a space.
PARTIAL_TOKENS = [
    b"\xc3",
    b"\xa9",
    b"\x89",
    b"\x97",
    b" \xc3",
    b"\xa9 ",
    b"\xa9\xc3",
    b"\xe2\x80",
    b"\x83",
]
OTHER_BYTES = [bytes([byte]) for byte in range(0x80, 0xC0) if bytes([byte]) not in PARTIAL_TOKENS]


def compile_automaton(constraint, vocabulary, mode=Mode.EXACT, prompt="", exact_length=None):
    key = VariantKey(mode, "a" if prompt[-1:].isalnum() else "", exact_length)
    return Compiler(vocabulary).get_variant(constraint, key).automaton


def is_accepted(automaton, tokens):
    """Run an automaton that has no lazy parts, one token at a time."""
    routes = automaton.routes
    decoder = routes.alphabet.decoder
    partial_tokens = [each.token for each in routes.alphabet.vocabulary.partial_tokens]
    state, node, counts = 0, 0, np.zeros(2, int)
    for token in tokens:
        if token in partial_tokens:
            move = decoder.moves[node, partial_tokens.index(token)]
            token_class, node = routes.move_classes[move], decoder.move_nodes[move]
        elif node:
            return False
        else:
            token_class = routes.token_classes[token]
        edge = automaton.route_edges[state, routes.committed_routes[token_class]]
        counts += automaton.edges.increments[state, edge]
        state = automaton.edges.targets[state, edge]
    return bool(not node and automaton.distances.get_distances(state, counts) == 0)


def decode_tokens(vocabulary, tokens):
    """Return the text of `tokens`, or None if they are not valid UTF-8."""
    try:
        return b"".join(vocabulary.token_bytes[token] for token in tokens).decode()
    except UnicodeDecodeError:
        return None


def enumerate_sequences(token_count, max_length):
    lengths = range(max_length + 1)
    return (s for length in lengths for s in itertools.product(range(token_count), repeat=length))


def create_uniform_hmm(vocabulary):
    return HMM([1.0], [[1.0]], [[1 / len(vocabulary)] * len(vocabulary)])


def create_batch(automaton, hmm, budget, prefix=(), history=0, **steering):
    """Return a batch state of one row that has written `prefix`."""
    batch = BatchState(hmm, history)
    batch.add_rows([RowSpec(automaton, budget, steering=SteeringConfig(**steering))])
    for token in prefix:
        batch.advance(torch.tensor([token], device=hmm.device))
    return batch
