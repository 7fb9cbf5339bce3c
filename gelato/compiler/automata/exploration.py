"""From a scanner to the table of its states and transitions."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache

import numpy as np

from gelato.arrays import Array
from gelato.compiler.automata.automaton import REJECT, Automaton
from gelato.compiler.automata.scanners import Scanner, Symbol
from gelato.limits import check_size


def explore_scanner(
    scanner: Scanner, symbols: list[Symbol], negated: bool = False
) -> tuple[Automaton, Array]:
    """Enumerate the states of `scanner`.

    With many keywords, states and symbols are both many. But a state responds to few keys, so most
    of its row is that of a fallback state, or is decided by the symbols' shapes.

    Returns:
        An automaton over the indices of `symbols`, which may have unreachable states, and
        `scanner.end_token` of each state, [states, 3].
    """
    states: list[Hashable] = [scanner.start]
    numbers = {scanner.start: 0}
    columns = defaultdict(list)
    for column, symbol in enumerate(symbols):
        columns[symbol.key].append(column)
    shapes = [symbol.shape for symbol in symbols]
    unnamed = [Symbol(None, shape) for shape in dict.fromkeys(shapes)]

    def get_number(state: Hashable) -> int:
        if numbers.setdefault(state, len(states)) == len(states):
            states.append(state)
            check_size(len(states), len(symbols))
        return numbers[state]

    @cache
    def compute_row(state: Hashable) -> list[int]:
        if state is None:
            return [numbers[None]] * len(symbols)
        fallback, keys = scanner.get_fallback(state)
        if fallback is None:
            by_shape = {symbol.shape: get_number(scanner.step(state, symbol)) for symbol in unnamed}
            targets = list(map(by_shape.__getitem__, shapes))
        else:
            targets = compute_row(fallback).copy()
        for column in sorted(column for key in keys for column in columns.get(key, ())):
            targets[column] = get_number(scanner.step(state, symbols[column]))
        return targets

    rows = []
    token_ends = []
    for state in states:
        rows.append(compute_row(state))
        next_start, *increments = scanner.end_token(state)
        token_ends.append([get_number(next_start), *increments])
    compute_row.cache_clear()  # it refers to itself, and would wait for the garbage collector
    verdicts = np.array([scanner.get_verdict(state) for state in states])
    if negated:
        verdicts = (verdicts == REJECT).astype(verdicts.dtype)
    representatives = list(map(scanner.get_representative, states))
    cluster_ids = {state: index for index, state in enumerate(dict.fromkeys(representatives))}
    automaton = Automaton(
        np.array(rows, np.int32),
        verdicts,
        np.arange(len(symbols)),
        np.array([cluster_ids[state] for state in representatives]),
        np.array([a != b for a, b in zip(states, representatives, strict=True)], int),
    )
    return automaton, np.array(token_ends, np.int32)
