"""The deterministic automaton of a regular expression, by the subset construction."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gelato.arrays import Array
from gelato.compiler.automata.automaton import ACCEPT, REJECT
from gelato.compiler.regex.nfa import Nfa
from gelato.compiler.regex.subsets import SubsetStepper, Threads, is_accepting
from gelato.compiler.regex.symbols import compute_symbols
from gelato.constraints.regex_parser import parse_regex
from gelato.errors import TooLarge
from gelato.limits import MAX_PATTERN_STEPS, MAX_STATES, check_size, refuse_deep_nesting
from gelato.tokenization.characters import Partition

# For each bit mask of symbols, the source and the target of its transitions.
type _Transitions = dict[int, list[tuple[int, int]]]


class StateMachine(NamedTuple):
    """A DFA over characters, whose start state is 0.

    Attributes:
        table: the next state, [states, symbols].
        verdicts: ACCEPT or REJECT, [states].
        symbols: labels each character with its symbol.
    """

    table: Array
    verdicts: Array
    symbols: Partition


def compile_pattern(pattern: str, flags: int = 0) -> StateMachine:
    """Return the DFA for the texts that `re.fullmatch(pattern, text, flags)` matches.

    Raises:
        InvalidConstraint, UnsupportedConstraint: as `parse_regex` does.
        TooLarge: if the pattern or its automaton is past the limits.
    """
    with refuse_deep_nesting("the pattern"):
        nfa = Nfa(parse_regex(pattern, flags))
        symbols, set_masks = compute_symbols(list(nfa.set_indices))
        symbol_count = int(symbols.labels.max()) + 1
        stepper = SubsetStepper(nfa, set_masks, symbol_count)
        states, transitions = _explore_states(stepper, stepper.compute_closure(nfa.start, 0))
        verdicts = np.array([ACCEPT if is_accepting(state) else REJECT for state in states])
    return StateMachine(_build_table(transitions, len(states), symbol_count), verdicts, symbols)


def _explore_states(stepper: SubsetStepper, start: Threads) -> tuple[list[Threads], _Transitions]:
    states = [start]
    state_indices = {start: 0}
    transitions: _Transitions = defaultdict(list)
    for source, state in enumerate(states):
        for mask in stepper.partition_symbols(state):
            successor = stepper.advance_threads(state, mask & -mask)
            if (target := state_indices.setdefault(successor, len(states))) == len(states):
                states.append(successor)
            transitions[mask].append((source, target))
        if len(states) > MAX_STATES or stepper.step_count > MAX_PATTERN_STEPS:
            raise TooLarge(
                f"the pattern's automaton is past the limit of {MAX_STATES:,} states, or of "
                f"{MAX_PATTERN_STEPS:,} steps to build"
            )
    return states, transitions


def _build_table(transitions: _Transitions, state_count: int, symbol_count: int) -> Array:
    check_size(state_count, symbol_count)
    table = np.empty((state_count, symbol_count), np.int32)
    for mask, pairs in transitions.items():
        sources, targets = np.array(pairs).T
        bits = np.frombuffer(mask.to_bytes(symbol_count // 8 + 1, "little"), np.uint8)
        columns = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        table[sources[:, None], columns] = targets[:, None]
    return table
