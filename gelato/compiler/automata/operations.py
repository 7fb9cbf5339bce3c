"""Products and concatenation of automata."""

from collections.abc import Sequence

import numpy as np

from gelato.arrays import Array, intersect_classes
from gelato.compiler.automata.automaton import ACCEPT, REJECT, Automaton
from gelato.limits import check_size
from gelato.tokenization.vocabulary import EMPTY_PIECE

# Pairs of states are looked up in an array up to this many, and in a dictionary past it.
_MAX_DENSE_PAIRS = 2**24
# After this many pieces of a suffix, the gap before it is taken to be over.
_COMMITTING_PIECES = 8


class _PairNumbers:
    """Numbers the codes of state pairs in order of discovery. Code 0 has number 0."""

    def __init__(self, code_count: int) -> None:
        # Both hold each number plus 1, so that the array's untouched pages mean "not seen".
        self._dense = np.zeros(code_count, np.int32) if code_count <= _MAX_DENSE_PAIRS else None
        self._sparse: dict[int, int] = {}
        self.count = 0

    def assign(self, codes: Array) -> tuple[Array, Array]:
        """Return the number of each of `codes`, and the distinct codes that were new."""
        if self._dense is None:
            distinct, indices = np.unique(codes, return_inverse=True)
            known = self._sparse
            assigned = [known.setdefault(code, len(known) + 1) for code in distinct.tolist()]
            new_codes = distinct[np.greater(assigned, self.count)]
            numbers: Array = np.array(assigned, np.int32)[indices].reshape(codes.shape)
        else:
            new_codes = np.unique(codes[self._dense[codes] == 0])
            self._dense[new_codes] = self.count + 1 + np.arange(len(new_codes))
            numbers = self._dense[codes]
        self.count += len(new_codes)
        return numbers - 1, new_codes


def multiply(left: Automaton, right: Automaton, conjunction: bool) -> tuple[Automaton, Array]:
    """Return the reachable part of the product, which is not minimized.

    Args:
        conjunction: accept the texts that both accept; otherwise those that either does.

    Returns:
        The product, and the left and right state [states, 2] of each of its states.

    Raises:
        TooLarge: if it is past the limits.
    """
    left_columns, right_columns, classes = intersect_classes(left.classes, right.classes)
    check_size(max(len(left), len(right)), len(left_columns))
    # Once one side has settled the outcome, the other's state no longer matters.
    settled = [x.find_sinks() & ((x.verdicts == REJECT) == conjunction) for x in (left, right)]
    sink = int(settled[0].argmax()) * len(right) + int(settled[1].argmax())
    overflow = len(left) * len(right)
    left_codes = np.where(settled[0], overflow, np.arange(len(left)) * len(right))
    right_codes = np.where(settled[1], overflow, np.arange(len(right)))
    left_table = left_codes[left.table[:, left_columns]]
    right_table = right_codes[right.table[:, right_columns]]
    numbers = _PairNumbers(overflow)
    frontiers = [numbers.assign(np.zeros(1, np.int64))[1]]
    rows = []
    while len(frontiers[-1]):
        left_states, right_states = np.divmod(frontiers[-1], len(right))
        codes = left_table[left_states] + right_table[right_states]
        codes[codes >= overflow] = sink
        targets, new_codes = numbers.assign(codes)
        check_size(numbers.count, len(left_columns))
        rows.append(targets)
        frontiers.append(new_codes)
    left_states, right_states = np.divmod(np.concatenate(frontiers), len(right))
    sides = np.stack([left.verdicts[left_states], right.verdicts[right_states]])
    verdicts = sides.max(0) * (sides.all(0) | (not conjunction))
    pairs = left.clusters[left_states].astype(np.int64) * len(right) + right.clusters[right_states]
    clusters = np.unique(pairs, return_inverse=True)[1]
    ranks = left.ranks[left_states] + right.ranks[right_states]
    product = Automaton(np.concatenate(rows), verdicts, classes, clusters, ranks)
    return product, np.column_stack([left_states, right_states])


def combine(left: Automaton, right: Automaton, conjunction: bool) -> Automaton:
    """Return the minimal automaton for the product that `multiply` describes."""
    return multiply(left, right, conjunction)[0].minimize()


def intersect_all(automata: Sequence[Automaton]) -> tuple[Automaton, Array]:
    """Return the conjunction, and each one's state [states, automata] in each of its states."""
    product, *others = automata
    components = np.arange(len(product))[:, None]
    for other in others:
        product, pairs = multiply(product, other, conjunction=True)
        components = np.column_stack([components[pairs[:, 0]], pairs[:, 1]])
    return product, components


def append_suffix(gap: Automaton, suffix: list[list[int]]) -> Automaton:
    """Return an automaton for the texts of `gap` that continue with a suffix, piece by piece.

    Args:
        suffix: for each of its pieces, the ids that the piece has.
    """
    pieces = [ids[0] for ids in suffix]
    marks = np.zeros_like(gap.classes)
    for mark, ids in enumerate([[EMPTY_PIECE], *suffix], 1):
        marks[ids] = mark
    columns, _, classes = intersect_classes(gap.classes, marks)
    # Copy k of the states has just read k pieces of what may be the suffix; a chain follows.
    copy_count = min(len(pieces), _COMMITTING_PIECES)
    size = len(gap)
    chain_start = copy_count * size - copy_count
    dead = chain_start + len(pieces) + 1
    check_size(dead + 1, len(columns))
    table = np.full((dead + 1, len(columns)), dead, np.int32)
    gap_table = gap.table[:, columns]
    table[: copy_count * size] = np.tile(gap_table, (copy_count, 1))
    accepting = np.flatnonzero(gap.verdicts)
    steps = [(copy * size + accepting, accepting, 0) for copy in range(copy_count)]
    steps += [(k * size + np.arange(size), np.arange(size), k) for k in range(1, copy_count)]
    for rows, states, k in steps:
        column = classes[pieces[k]]
        if k + 1 == copy_count:
            table[rows, column] = chain_start + copy_count
        else:
            table[rows, column] = gap_table[states, column] + (k + 1) * size
    for k in range(copy_count, len(pieces)):
        table[chain_start + k, classes[pieces[k]]] = chain_start + k + 1
    table[:, classes[EMPTY_PIECE]] = np.arange(dead + 1)
    result = Automaton.create(
        table, np.where(np.arange(dead + 1) == dead - 1, ACCEPT, REJECT), classes
    )
    result.clusters[: copy_count * size] = (
        gap.clusters + size * np.arange(copy_count)[:, None]
    ).ravel()
    result.ranks[: copy_count * size] = np.tile(gap.ranks, copy_count)
    return result.minimize()
