"""Structure checks. Scopes are bit masks over the variables.

`deterministic`, `structured` and `compatible` are conservative: True is always right.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from pc_core.circuits.nodes import Node, Outer, Product, Sum, Table, in_order

# A box that holds a unit's support: masks of the categories allowed, for constrained variables.
type Box = dict[int, int]


def scopes_of(root: Node) -> dict[Node, int]:
    """Return the scope of each node, children first."""
    scopes: dict[Node, int] = {}
    for node in in_order(root):
        parts = [scopes[child] for child in node.children] or [1 << v for v in node.variables]
        scopes[node] = functools.reduce(operator.or_, parts)
    return scopes


class Structure:
    """What can be told from a circuit's graph alone."""

    def __init__(self, root: Node) -> None:
        scopes = scopes_of(root)
        self.smooth = self.decomposable = True
        # Whether each product splits into single variables, as a mixture of factorised models does.
        self.factorised = True
        for node, scope in scopes.items():
            parts = [scopes[child] for child in node.children]
            if isinstance(node, Sum):
                self.smooth &= all(part == scope for part in parts)
            elif node.children:
                self.decomposable &= sum(part.bit_count() for part in parts) == scope.bit_count()
                self.factorised &= all(
                    scopes[child].bit_count() == 1 or isinstance(child, Product | Outer)
                    for child in node.children
                )
            else:
                self.factorised &= len(node.variables) == 1
        self.scope, self.scopes = scopes[root], set(scopes.values())

    @functools.cached_property
    def structured(self) -> bool:
        return self.compatible(self)

    def compatible(self, other: "Structure") -> bool:
        if not (self.decomposable and other.decomposable):
            return False
        if self.factorised or other.factorised:
            return True
        common = self.scope & other.scope
        return _nested({scope & common for scope in self.scopes | other.scopes})


def _nested(scopes: Iterable[int]) -> bool:
    """Whether any two scopes are nested or disjoint, so that one tree of variables has them all."""
    # The largest scopes so far, by their lowest variable.
    outermost: dict[int, int] = {}
    covered = 0
    for scope in sorted(scopes, key=int.bit_count):
        rest = scope & covered
        while rest:
            inner = outermost.pop(rest & -rest, None)
            if inner is None or inner & ~scope:
                return False
            rest ^= inner
        outermost[scope & -scope] = scope
        covered |= scope
    return True


def deterministic(root: Node) -> bool:
    """Whether the inputs that each sum gives weight to have supports in disjoint boxes."""
    boxes: dict[Node, list[Box | None]] = {}
    for node in in_order(root):
        inputs = [boxes[child] for child in node.children]
        if isinstance(node, Sum):
            units = list(itertools.chain(*inputs))
            patterns = [row.tobytes() for row in node.arrays["weights"] != 0]
            hulls: dict[bytes, Box | None] = {}
            for pattern in set(patterns):
                live = [b for b in itertools.compress(units, pattern) if b is not None]
                if not _disjoint(live):
                    return False
                hulls[pattern] = _hull(live)
            boxes[node] = [hulls[pattern] for pattern in patterns]
        elif isinstance(node, Outer):
            boxes[node] = [_meet(factors) for factors in itertools.product(*inputs)]
        elif isinstance(node, Product):
            boxes[node] = [_meet(factors) for factors in zip(*inputs, strict=True)]
        elif isinstance(node, Table):
            boxes[node] = [_support(node.variables[0], row) for row in node.arrays["values"] != 0]
        else:
            boxes[node] = [{}] * node.width
    return True


def _support(variable: int, allowed: np.ndarray) -> Box | None:
    """The mask is negative if it has the last category, so that all of them together are -1."""
    mask = int.from_bytes(np.packbits(allowed, bitorder="little").tobytes(), "little")
    mask -= int(allowed[-1]) << len(allowed)
    return None if mask == 0 else {} if mask == -1 else {variable: mask}


def _meet(boxes: Iterable[Box | None]) -> Box | None:
    met: Box = {}
    for box in boxes:
        if box is None:
            return None
        met |= {variable: mask & met.get(variable, -1) for variable, mask in box.items()}
    return met if all(met.values()) else None


def _hull(boxes: list[Box]) -> Box | None:
    if not boxes:
        return None
    common = set(boxes[0]).intersection(*boxes)
    hull = {v: functools.reduce(operator.or_, (box[v] for box in boxes)) for v in common}
    return {variable: mask for variable, mask in hull.items() if mask != -1}


def _disjoint(boxes: list[Box]) -> bool:
    """Split the boxes by a variable on which they agree or are apart; compare pairs otherwise."""
    if len(boxes) < 2:
        return True
    for variable in set(boxes[0]).intersection(*boxes):
        groups = defaultdict(list)
        for box in boxes:
            groups[box[variable]].append(box)
        before = itertools.accumulate(groups, operator.or_, initial=0)
        if len(groups) > 1 and not any(map(operator.and_, groups, before)):
            return all(map(_disjoint, groups.values()))
    return all(_meet(pair) is None for pair in itertools.combinations(boxes, 2))
