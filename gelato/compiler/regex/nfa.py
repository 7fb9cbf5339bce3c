"""The nondeterministic automaton of a regular expression: Thompson's construction."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from gelato.constraints.regex_parser import parse_regex
from gelato.constraints.regex_syntax import (
    WORD_BOUNDARY_PATTERN,
    Alternation,
    Anchor,
    AnchorKind,
    CharacterSet,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
)
from gelato.errors import TooLarge
from gelato.limits import MAX_PATTERN_NODES

# The accepting nodes of the whole pattern, and of a look-ahead. The latter loops on any character.
PATTERN_END = 0
LOOKAHEAD_END = 1

_ANCHOR_PATTERNS = {
    AnchorKind.TEXT_START: r"(?<![\x00-\U0010ffff])",
    AnchorKind.TEXT_END: r"(?![\x00-\U0010ffff])",
    AnchorKind.DOLLAR: r"(?=\n?\Z)",
    AnchorKind.LINE_START: r"(?<![^\n])",
    AnchorKind.LINE_END: r"(?![^\n])",
    AnchorKind.WORD_BOUNDARY: WORD_BOUNDARY_PATTERN,
}


class NodeKind(Enum):
    CONSUME = auto()
    SPLIT = auto()
    LOOKAHEAD = auto()
    LOOKBEHIND = auto()


class Node(NamedTuple):
    """One state of an NFA.

    Attributes:
        targets: the indices of its successors.
        operand: the index of a character set; for LOOKAHEAD, that of the body's start node.
        is_positive: whether the operand of an assertion must match.
    """

    kind: NodeKind
    targets: Sequence[int]
    operand: int = -1
    is_positive: bool = True


class Nfa:
    """An NFA with assertions. It is built in reverse, so that each node's successor exists first.

    Args:
        terms: the result of `parse_regex`.

    Attributes:
        start: the index of the start node in `nodes`.
        set_indices: the index of each distinct character set.

    Raises:
        TooLarge: if it has more than MAX_PATTERN_NODES nodes.
    """

    def __init__(self, terms: Terms) -> None:
        self.set_indices: dict[CharacterSet, int] = {}
        any_character = self._intern_set(CharacterSet(int(re.DOTALL), is_dot=True))
        self.nodes = [
            Node(NodeKind.CONSUME, ()),
            Node(NodeKind.CONSUME, (LOOKAHEAD_END,), any_character),
        ]
        self.start = self._add_sequence(terms, PATTERN_END)

    def _add_sequence(self, terms: Terms, successor: int) -> int:
        for term in reversed(terms):
            successor = self._add_term(term, successor)
        return successor

    def _add_term(self, term: Term, successor: int) -> int:
        match term:
            case CharacterSet():
                return self._add_node(Node(NodeKind.CONSUME, (successor,), self._intern_set(term)))
            case Alternation(branches):
                return self._add_branches(branches, successor)
            case Repeat():
                return self._add_repeat(term, successor)
            case Anchor():
                return self._add_sequence(_expand_anchor(term), successor)
            case Lookahead(body, is_positive):
                operand = self._add_sequence(body, LOOKAHEAD_END)
                return self._add_node(Node(NodeKind.LOOKAHEAD, (successor,), operand, is_positive))
            case Lookbehind(characters, is_positive):
                operand = self._intern_set(characters)
                return self._add_node(Node(NodeKind.LOOKBEHIND, (successor,), operand, is_positive))

    def _add_branches(self, branches: Sequence[Terms], successor: int) -> int:
        """Branches with a common prefix share its nodes, so that a list of words is a trie."""
        groups: dict[Term | int, list[Terms]] = defaultdict(list)
        for index, branch in enumerate(branches):
            groups[branch[0] if branch and _is_literal(branch[0]) else index].append(branch)
        targets = []
        for group in groups.values():
            if len(group) == 1:
                targets.append(self._add_sequence(group[0], successor))
                continue
            length = _measure_literal_prefix(group)
            suffixes = self._add_branches([branch[length:] for branch in group], successor)
            targets.append(self._add_sequence(group[0][:length], suffixes))
        return self._add_node(Node(NodeKind.SPLIT, targets))

    def _add_repeat(self, repeat: Repeat, successor: int) -> int:
        node = successor
        copy_count = repeat.max_count
        if copy_count is None:
            loop_targets = [successor]
            node = self._add_node(Node(NodeKind.SPLIT, loop_targets))
            loop_targets.append(self._add_sequence(repeat.body, node))
            copy_count = repeat.min_count
        for index in reversed(range(copy_count)):
            body = self._add_sequence(repeat.body, node)
            targets = (body,) if index < repeat.min_count else (body, successor)
            node = self._add_node(Node(NodeKind.SPLIT, targets))
        return node

    def _intern_set(self, characters: CharacterSet) -> int:
        return self.set_indices.setdefault(characters, len(self.set_indices))

    def _add_node(self, node: Node) -> int:
        if len(self.nodes) == MAX_PATTERN_NODES:
            raise TooLarge(
                f"with repeats expanded, the pattern is past the limit of {MAX_PATTERN_NODES:,} "
                "parts"
            )
        self.nodes.append(node)
        return len(self.nodes) - 1


@cache
def _expand_anchor(anchor: Anchor) -> Terms:
    return parse_regex(_ANCHOR_PATTERNS[anchor.kind], anchor.flags)


def _is_literal(term: Term) -> bool:
    return isinstance(term, CharacterSet) and term.literal is not None


def _measure_literal_prefix(branches: list[Terms]) -> int:
    """Return the length of the longest run of literals that all `branches` start with."""
    length = 0
    for first, *others in zip(*branches, strict=False):
        if not _is_literal(first) or any(term != first for term in others):
            break
        length += 1
    return length
