"""The transitions of the subset construction, for an NFA with look-aheads and look-behinds."""

from collections.abc import Iterator

from gelato.compiler.regex.nfa import LOOKAHEAD_END, PATTERN_END, Nfa, NodeKind
from gelato.errors import TooLarge
from gelato.limits import MAX_PATTERN_STEPS

# A thread is the index of a CONSUME node, and its guards: the look-aheads that are undecided. A
# guard is whether the look-ahead must match, and the threads of its body.
type _Guards = frozenset[tuple[bool, Threads]]
type _Thread = tuple[int, _Guards]
type Threads = frozenset[_Thread]

_NO_GUARDS: _Guards = frozenset()
_MATCHED_LOOKAHEAD: Threads = frozenset([(LOOKAHEAD_END, _NO_GUARDS)])
_MAX_CLOSURE_SIZE = MAX_PATTERN_STEPS // 16


def is_accepting(threads: Threads) -> bool:
    """Return whether the text may end in the state `threads`."""
    return any(
        node_index in (PATTERN_END, LOOKAHEAD_END)
        and all(is_accepting(body) == is_positive for is_positive, body in guards)
        for node_index, guards in threads
    )


class SubsetStepper:
    """Advances sets of threads. A symbol is passed as a mask with its one bit set.

    Args:
        set_masks: the bit mask of symbols for each character set of `nfa`.

    Attributes:
        step_count: the threads processed so far, as a measure of the work done.
    """

    def __init__(self, nfa: Nfa, set_masks: list[int], symbol_count: int) -> None:
        self.step_count = 0
        self._nodes = nfa.nodes
        # PATTERN_END has the operand -1, which selects the empty mask.
        self._set_masks = [*set_masks, 0]
        self._full_mask = (1 << symbol_count) - 1
        self._lookbehind_masks = {
            set_masks[node.operand] for node in nfa.nodes if node.kind is NodeKind.LOOKBEHIND
        }
        self._closures: dict[tuple[int, int], Threads] = {}
        self._partitions: dict[frozenset[int], list[int]] = {}

    def partition_symbols(self, threads: Threads) -> list[int]:
        """Return masks that cover all symbols; those in one mask advance `threads` identically."""
        masks = frozenset(self._iterate_masks(threads))
        if masks not in self._partitions:
            blocks = [self._full_mask]
            for mask in masks | self._lookbehind_masks:
                blocks = [
                    part for block in blocks for part in (block & mask, block & ~mask) if part
                ]
            self._partitions[masks] = blocks
        return self._partitions[masks]

    def advance_threads(self, threads: Threads, symbol: int) -> Threads:
        """Return the state that follows `threads` on `symbol`."""
        successors: set[_Thread] = set()
        for node_index, guards in threads:
            node = self._nodes[node_index]
            if not self._set_masks[node.operand] & symbol:
                continue
            closure = self.compute_closure(node.targets[0], symbol)
            self.step_count += len(closure)
            if not guards:
                successors |= closure
                continue
            undecided = _resolve_guards(
                [(is_positive, self.advance_threads(body, symbol)) for is_positive, body in guards]
            )
            if undecided is not None:
                successors.update((target, added | undecided) for target, added in closure)
        self.step_count += len(threads)
        return _MATCHED_LOOKAHEAD if successors >= _MATCHED_LOOKAHEAD else frozenset(successors)

    def compute_closure(self, node_index: int, previous_symbol: int) -> Threads:
        """Return the epsilon closure of a node. `previous_symbol` is 0 at the start of the text.

        Raises:
            TooLarge: if it has too many threads.
        """
        key = (node_index, previous_symbol if self._lookbehind_masks else 0)
        if key not in self._closures:
            visited = set()
            stack = [(node_index, _NO_GUARDS)]
            while stack:
                if (thread := stack.pop()) in visited:
                    continue
                visited.add(thread)
                stack += self._follow_epsilon_edges(*thread, previous_symbol)
                if len(visited) > _MAX_CLOSURE_SIZE:
                    raise TooLarge(f"the pattern is past the limit of {MAX_PATTERN_STEPS:,} steps")
            self.step_count += len(visited)
            self._closures[key] = frozenset(
                thread for thread in visited if self._nodes[thread[0]].kind is NodeKind.CONSUME
            )
        return self._closures[key]

    def _follow_epsilon_edges(
        self, node_index: int, guards: _Guards, previous_symbol: int
    ) -> list[_Thread]:
        kind, targets, operand, is_positive = self._nodes[node_index]
        if kind is NodeKind.CONSUME:
            return []
        if kind is NodeKind.LOOKBEHIND:
            if bool(self._set_masks[operand] & previous_symbol) != is_positive:
                return []
        elif kind is NodeKind.LOOKAHEAD:
            added = _resolve_guards([(is_positive, self.compute_closure(operand, previous_symbol))])
            if added is None:
                return []
            guards |= added
        return [(target, guards) for target in targets]

    def _iterate_masks(self, threads: Threads) -> Iterator[int]:
        for node_index, guards in threads:
            yield self._set_masks[self._nodes[node_index].operand]
            for _, body in guards:
                yield from self._iterate_masks(body)


def _resolve_guards(guards: list[tuple[bool, Threads]]) -> _Guards | None:
    """Return those of `guards` that are undecided, or None if one has failed."""
    undecided = []
    for is_positive, body in guards:
        if body and not _MATCHED_LOOKAHEAD.issubset(body):
            undecided.append((is_positive, body))
        elif bool(body) != is_positive:
            return None
    return frozenset(undecided)
