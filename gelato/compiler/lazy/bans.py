"""A long list of banned words, kept as an automaton over characters and run only where needed."""

from typing import NamedTuple

import numpy as np

from gelato.arrays import Array, renumber
from gelato.compiler.automata.automaton import find_equivalent_states
from gelato.compiler.automata.scanners import Scanner
from gelato.compiler.routes import FORBIDDEN, Routes
from gelato.tokenization.utf8 import BETWEEN_CHARACTERS, IMPOSSIBLE, INVALID_MOVE
from gelato.tokenization.vocabulary import EMPTY_PIECE, NO_PIECE


class _Paths(NamedTuple):
    """Each valid token at one UTF-8 node, once for each character that it may begin."""

    tokens: Array
    routes: Array
    pieces: Array  # [paths, 3], like `Routes.inputs`
    extra_costs: Array  # the tokens that the character takes beyond the route's cost


class Arrivals(NamedTuple):
    """Where the tokens lead from one state.

    Attributes:
        routes, blocks: the distinct pairs of a route and a block.
        tokens, pairs, extra_costs: for each path, its token, its pair and its extra cost.
    """

    routes: Array
    blocks: Array
    tokens: Array
    pairs: Array
    extra_costs: Array


class BanAutomaton:
    """Completions are sought among one token for each route.

    States that no run of those tokens tells apart form a *block*; there are few.

    Args:
        scanner: accepts the texts that have a banned word.

    Attributes:
        blocks: each state's block.
        targets: [blocks, routes].
        is_clean: whether the text may end in each block.
        is_dead: whether no route leads from each block to a clean one.
    """

    def __init__(self, scanner: Scanner, routes: Routes) -> None:
        self._routes = routes
        self._alphabet = alphabet = routes.alphabet
        automaton, self._columns = alphabet.build_character_automaton(scanner)
        self._table = automaton.table
        self._symbols = np.array([self._columns[c] for c in alphabet.vocabulary.pieces.characters])
        self._initial_paths = paths = self._list_paths(BETWEEN_CHARACTERS)
        is_banned = automaton.verdicts.astype(bool)
        # Each route is represented by its cheapest path that is not itself a banned word.
        order = np.lexsort([is_banned[self._follow(0, paths)], paths.extra_costs, paths.routes])
        states = np.arange(len(automaton))
        table = states[:, None].repeat(len(routes.costs), 1)
        for path in order[np.flatnonzero(np.diff(paths.routes[order], prepend=-1))]:
            table[:, paths.routes[path]] = self._read_pieces(states, paths.pieces[path])
        first, self.blocks = find_equivalent_states(table, automaton.verdicts)
        self.targets = self.blocks[table[first]]
        self.is_clean = ~is_banned[first]
        self.is_dead = ~self.is_clean[self.targets].any(1)
        self.nbytes = self._table.nbytes + sum(array.nbytes for array in paths)

    def advance(self, state: int, head_piece: int, piece: int) -> int:
        """Return the state after the character that a token completes, and the token's piece."""
        return int(self._read_pieces(np.array(state), np.array([head_piece, piece])))

    def find_arrivals(self, state: int, node: int) -> Arrivals:
        """Return where each token leads from `state`, at a node of the UTF-8 decoder."""
        paths = self._initial_paths if node == BETWEEN_CHARACTERS else self._list_paths(node)
        codes = paths.routes * len(self.is_clean) + self.blocks.take(self._follow(state, paths))
        distinct, pairs = renumber(codes) if len(codes) else (codes, codes)
        routes, blocks = np.divmod(distinct, len(self.is_clean))
        return Arrivals(routes, blocks, paths.tokens, pairs, paths.extra_costs)

    def _read_pieces(self, states: Array, pieces: Array) -> Array:
        for character in "".join(self._alphabet.texts[piece] for piece in pieces):
            states = self._table[states, self._columns[character]]
        return states

    def _follow(self, state: int, paths: _Paths) -> Array:
        heads, pieces, tails = paths.pieces.T
        if paths is self._initial_paths:
            strings = self._alphabet.vocabulary.pieces
            states = strings.compute_targets(self._table, self._symbols, state).take(pieces)
        else:
            states = np.array(list(map(self.advance, [state] * len(heads), heads, pieces)), int)
        split = np.flatnonzero(tails)
        columns = [self._columns[self._alphabet.texts[tail]] for tail in tails[split].tolist()]
        states[split] = self._table[states[split], columns]
        return states

    def _list_paths(self, node: int) -> _Paths:
        routes = self._routes
        vocabulary = self._alphabet.vocabulary
        decoder = self._alphabet.decoder
        moves = decoder.moves[node]
        costs = decoder.costs[decoder.move_nodes[moves]]
        indices, regions = np.nonzero((costs < IMPOSSIBLE) & (moves != INVALID_MOVE)[:, None])
        tokens = np.array([vocabulary.partial_tokens[index].token for index in indices], int)
        moves = moves[indices]
        heads = self._alphabet.region_pieces[decoder.move_regions[moves]]
        tails = self._alphabet.region_pieces[regions]
        options = routes.options[routes.move_classes[moves]]
        matches = routes.inputs[options, 2] == routes.classes[tails][:, None]
        chosen = options[np.arange(len(options)), matches.argmax(1)]
        pieces = np.column_stack([heads, decoder.move_pieces[moves], tails])
        partial = _Paths(tokens, chosen, pieces, costs[indices, regions] - routes.costs[chosen])
        if node != BETWEEN_CHARACTERS:
            return partial
        is_whole = (vocabulary.token_pieces != NO_PIECE) & (routes.token_classes > FORBIDDEN)
        tokens = np.flatnonzero(is_whole)
        pieces = np.full((len(tokens), 3), EMPTY_PIECE)
        pieces[:, 1] = vocabulary.token_pieces[tokens]
        whole = tokens, routes.options[routes.token_classes[tokens], 0], pieces, 0 * tokens
        return _Paths(*map(np.concatenate, zip(whole, partial, strict=True)))
