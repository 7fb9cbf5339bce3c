"""From classes of pieces to classes of tokens, some of which start or end inside a character."""

import numpy as np

from gelato.arrays import Array, find_distinct_rows, renumber
from gelato.compiler.automata.alphabet import Alphabet
from gelato.compiler.distances import UNREACHABLE_DISTANCE
from gelato.tokenization.utf8 import BETWEEN_CHARACTERS, IMPOSSIBLE, INVALID_MOVE
from gelato.tokenization.vocabulary import EMPTY_PIECE, NO_PIECE

# The first two token classes, which have the routes of the same numbers.
END, FORBIDDEN = 0, 1

type _Route = tuple[int, int, int, int]


class Routes:
    """The ways in which a token can move any automaton whose pieces fall into `classes`.

    A *route* reads three classes of pieces: the character that the token completes, the token's
    piece, and the character that it begins. An unfinished character takes no automaton states, so
    a token that begins one has several routes, one for each thing that the character can become.
    It is feasible if any of them is.

    Attributes:
        inputs: the three classes of each route, [routes, 3].
        costs: the further tokens that finishing each route's last character takes.
        lengths: the tokens that each route takes in all; UNREACHABLE_DISTANCE for END, FORBIDDEN
            and those that no token has between characters.
        starts_with_space: for each route.
        options: the routes of each token class, [token classes, most routes], padded by repeating.
        committed_routes: for each token class, its route without the unfinished character.
        token_classes: the class of each token between characters, [V].
        move_classes: the token class of each move of the alphabet's UTF-8 decoder.
    """

    def __init__(self, classes: Array, alphabet: Alphabet) -> None:
        self.classes = classes
        self.alphabet = alphabet
        self._empty = int(classes[EMPTY_PIECE])
        self._numbers: dict[_Route, int] = {}
        self._options: list[list[int]] = [[END], [FORBIDDEN]]
        self._committed = [END, FORBIDDEN]
        self.token_classes = self._classify_whole_tokens()
        self.move_classes = self._classify_moves()
        vocabulary = alphabet.vocabulary
        partial_tokens = [partial.token for partial in vocabulary.partial_tokens]
        moves = alphabet.decoder.moves[BETWEEN_CHARACTERS]
        self.token_classes[partial_tokens] = self.move_classes[moves]
        self.token_classes[vocabulary.end_tokens] = END

        neutral = (self._empty, self._empty, self._empty, 0)
        routes = np.array([neutral, neutral, *self._numbers], np.int32)
        self.inputs = routes[:, :3]
        self.costs = routes[:, 3]
        is_space = np.zeros(classes.max() + 1, bool)
        is_space[classes] = alphabet.starts_with_space
        first_input = self.inputs[np.arange(len(routes)), (self.inputs != self._empty).argmax(1)]
        self.starts_with_space = is_space[first_input]
        width = max(map(len, self._options))
        self.options = np.array([(routes * width)[:width] for routes in self._options])
        self.committed_routes = np.array(self._committed)
        usable = self.options[np.bincount(self.token_classes, minlength=len(self.options)) > 0]
        self.lengths = np.full(len(self.costs), UNREACHABLE_DISTANCE, np.int32)
        self.lengths[usable] = self.costs[usable] + 1
        self.lengths[[END, FORBIDDEN]] = UNREACHABLE_DISTANCE

    def compute_targets(self, table: Array, increments: Array | None = None) -> tuple[Array, Array]:
        """Follow each route from each state. END and FORBIDDEN lead nowhere here.

        Args:
            table: an automaton's transitions over `classes`, [states, classes].
            increments: what each of them adds to a counter.

        Returns:
            The targets, and the sums of `increments` or zeros, both [states, routes].
        """
        targets = np.arange(len(table), dtype=np.int32)[:, None].repeat(len(self.inputs), 1)
        totals = np.zeros(targets.shape, np.int32)
        for inputs in self.inputs.T:
            routes = np.flatnonzero(inputs != self._empty)
            indices = targets[:, routes] * table.shape[1] + inputs[routes]
            targets[:, routes] = table.take(indices)
            if increments is not None:
                totals[:, routes] += increments.take(indices)
        return targets, totals

    def _get_route(self, head: int, piece: int, tail: int, cost: int) -> int:
        return self._numbers.setdefault(
            (head, piece, tail, cost), FORBIDDEN + 1 + len(self._numbers)
        )

    def _add_class(self, head: int, piece: int, endings: list[tuple[int, int]]) -> int:
        if not endings:
            return FORBIDDEN
        self._options.append([self._get_route(head, piece, *ending) for ending in endings])
        self._committed.append(self._get_route(head, piece, self._empty, 0))
        return len(self._options) - 1

    def _classify_whole_tokens(self) -> Array:
        pieces = self.alphabet.vocabulary.token_pieces
        codes = np.where(pieces == NO_PIECE, self._empty, self.classes.take(pieces))
        piece_classes, indices = renumber(codes)
        numbers = [
            self._add_class(self._empty, piece, [(self._empty, 0)] if piece != self._empty else [])
            for piece in piece_classes.tolist()
        ]
        return np.array(numbers, np.int32).take(indices)

    def _classify_moves(self) -> Array:
        decoder = self.alphabet.decoder
        region_classes = self.classes[self.alphabet.region_pieces]
        order = region_classes.argsort()
        tails, starts = np.unique(region_classes[order], return_index=True)
        costs = np.minimum.reduceat(decoder.costs[:, order], starts, 1)
        first_nodes, node_kinds = find_distinct_rows(costs)
        endings = [
            [
                (tail, cost)
                for tail, cost in zip(tails.tolist(), row, strict=True)
                if cost < IMPOSSIBLE
            ]
            for row in costs[first_nodes].tolist()
        ]
        moves = np.column_stack(
            [
                region_classes[decoder.move_regions],
                self.classes[decoder.move_pieces],
                node_kinds[decoder.move_nodes],
            ]
        )
        first_moves, indices = find_distinct_rows(moves)
        numbers = [
            self._add_class(head, piece, endings[kind] if move != INVALID_MOVE else [])
            for move, (head, piece, kind) in zip(
                first_moves, moves[first_moves].tolist(), strict=True
            )
        ]
        return np.array(numbers, np.int32).take(indices)


def refine_for_routes(classes: Array, alphabet: Alphabet) -> Array:
    """Split `classes` as `Routes` needs: by leading whitespace, and the empty piece apart."""
    codes = 3 * classes.astype(np.int64) + alphabet.starts_with_space
    codes[EMPTY_PIECE] += 2
    return renumber(codes)[1]
