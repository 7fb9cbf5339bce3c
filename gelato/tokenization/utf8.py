"""A byte-level automaton that tracks characters which are split over several tokens."""

import sys
from functools import cached_property

import numpy as np

from gelato.arrays import Array, find_distinct_rows
from gelato.tokenization.characters import Partition
from gelato.tokenization.vocabulary import EMPTY_PIECE, Vocabulary

BETWEEN_CHARACTERS = 0
INVALID_MOVE = 0
# The cost of a region that a node cannot become. A character has at most 3 continuation bytes.
IMPOSSIBLE = 4
_FANOUT = 64
_INVALID_NODE = 1


class Utf8Decoder:
    """Its *nodes* are the classes of unfinished characters that can become the same regions.

    A *move* is the effect of one of the vocabulary's partial tokens at one node: the region of the
    character that it completes, its piece, and the node after it.

    Args:
        regions: divides the code points. Region 0 holds those that are never written in parts.

    Attributes:
        moves: the move of each partial token at each node, [nodes, partial tokens].
        move_regions: [moves]; 0 if the move completes no character.
        move_pieces, move_nodes: [moves].
        costs: the fewest tokens that complete a node as each region, [nodes, regions].
    """

    def __init__(self, vocabulary: Vocabulary, regions: Partition) -> None:
        self._tokens = vocabulary.partial_tokens
        self._region_count = int(regions.labels.max()) + 1
        self._build_trie(regions)
        self._build_moves()

    def _build_trie(self, regions: Partition) -> None:
        """A trie entry is a node, or the negated region of a complete character."""
        sizes = np.diff(regions.starts, append=sys.maxunicode + 1)
        by_point = np.where(regions.labels > 0, -regions.labels, _INVALID_NODE).astype(np.int32)
        by_point = np.pad(by_point.repeat(sizes), (0, 0x30000), constant_values=_INVALID_NODE)
        # Encodings of 2, 3 and 4 bytes; a code point with a shorter encoding is invalid in each.
        levels = [by_point[:stop].copy() for stop in (0x800, 0x10000, 0x140000)]
        for level, start in zip(levels, (0x80, 0x800, 0x10000), strict=True):
            level[:start] = _INVALID_NODE
        tables = [np.full((2, _FANOUT), _INVALID_NODE, np.int32)]
        lead_nodes = []
        while levels:
            rows = np.concatenate([tables[0][0], *levels]).reshape(-1, _FANOUT)
            first, numbers = find_distinct_rows(rows)
            nodes = np.where(numbers > 0, numbers - 1 + sum(map(len, tables)), _INVALID_NODE)
            tables.append(rows[first[1:]])
            ends = np.cumsum([len(level) // _FANOUT for level in levels])
            shortest, *levels = np.split(nodes[1:].astype(np.int32), ends[:-1])
            lead_nodes.append(shortest)
        self._trie = np.concatenate(tables)
        self._lead_nodes = np.concatenate(lead_nodes)  # for the bytes from 0xC0 on

    def _read_tail(self, tail: bytes) -> int:
        node = self._lead_nodes[tail[0] - 0xC0] if tail else BETWEEN_CHARACTERS
        for byte in tail[1:]:
            node = self._trie[node, byte % _FANOUT]
        return int(node)

    def _build_moves(self) -> None:
        node_count = len(self._trie)
        entries = np.arange(node_count)[:, None].repeat(len(self._tokens), 1)
        for position in range(IMPOSSIBLE):
            columns = [i for i, token in enumerate(self._tokens) if len(token.head) > position]
            symbols = [self._tokens[column].head[position] % _FANOUT for column in columns]
            entries[:, columns] = self._trie[entries[:, columns].clip(min=0), symbols]
        has_head = np.array([bool(token.head) for token in self._tokens], bool)
        pieces = np.array([token.piece for token in self._tokens], np.int64)
        tails = np.array([self._read_tail(token.tail) for token in self._tokens], np.int64)
        only_continues = has_head & (pieces == EMPTY_PIECE) & (tails == BETWEEN_CHARACTERS)
        is_unfinished = entries > 0
        nodes = np.where(is_unfinished, entries, tails)
        is_valid = (~is_unfinished | only_continues) & (nodes != _INVALID_NODE)
        piece_count = int(pieces.max(initial=0)) + 1
        codes = (-entries.clip(max=0) * piece_count + pieces) * node_count + nodes
        # No valid move has code 0, which would write nothing.
        distinct, moves = np.unique(np.append(0, codes * is_valid), return_inverse=True)
        self.moves = moves[1:].reshape(codes.shape).astype(np.int32)
        prefixes, self.move_nodes = np.divmod(distinct, node_count)
        self.move_regions, self.move_pieces = np.divmod(prefixes, piece_count)
        self._continuations = self.moves[:, only_continues]

    @cached_property
    def costs(self) -> Array:
        sources = np.arange(len(self.moves))[:, None] * len(self.move_nodes)
        nodes, moves = np.divmod(np.unique(sources + self._continuations), len(self.move_nodes))
        costs = np.full((len(self.moves), self._region_count), IMPOSSIBLE, np.int8)
        costs[nodes, self.move_regions[moves]] = 1
        costs[:, 0] = IMPOSSIBLE
        for _ in range(IMPOSSIBLE - 2):
            np.minimum.at(costs, nodes, costs[self.move_nodes[moves]] + 1)
        # Between characters there is nothing to complete, which region 0 stands for.
        costs[BETWEEN_CHARACTERS, 0] = 0
        return costs
