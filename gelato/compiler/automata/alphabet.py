"""The pieces that one constraint's automata read, and lifting scanners to automata over them."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gelato.arrays import Array, find_distinct_rows
from gelato.compiler.automata.automaton import Automaton
from gelato.compiler.automata.counters import CountAutomaton
from gelato.compiler.automata.exploration import explore_scanner
from gelato.compiler.automata.scanners import Scanner, Symbol
from gelato.constraints.keywords import continues_word
from gelato.tokenization.characters import KINDS, Partition, get_kind, get_multibyte_kinds
from gelato.tokenization.string_table import StringTable
from gelato.tokenization.utf8 import Utf8Decoder
from gelato.tokenization.vocabulary import EMPTY_PIECE, Vocabulary


def divide_into_regions(characters: Iterable[str], partitions: Iterable[Partition]) -> Partition:
    """Divide the multi-byte characters into the regions that a constraint treats alike.

    They are divided by kind and by `partitions`, and each of `characters` is a region of its own.
    Region 0 holds the characters that are never written in parts.
    """
    named = sorted(map(ord, characters))
    cuts = np.unique([0, *named, *(point + 1 for point in named)])
    parts = [get_multibyte_kinds(), Partition(cuts, cuts * np.isin(cuts, named)), *partitions]
    starts = np.unique(np.concatenate([part.starts for part in parts]))
    starts = starts[starts <= sys.maxunicode]
    labels = np.column_stack([part.label_points(starts) for part in parts])
    labels[labels[:, 0] == 0] = 0
    regions = find_distinct_rows(labels)[1]
    changes = np.flatnonzero(np.diff(regions, prepend=-1))
    return Partition(starts[changes], regions[changes])


class _Encoding(NamedTuple):
    """How each piece is presented to an automaton over symbols."""

    strings: StringTable
    character_symbols: Array  # for each of `strings.characters`
    piece_symbols: dict[int, int]  # for the pieces that are one symbol as a whole


class Alphabet:
    """The vocabulary's pieces, then one piece for each region but the first.

    A region's piece stands for any of its characters that is written in several tokens.

    Args:
        regions: from `divide_into_regions`.

    Attributes:
        region_pieces: the piece of each region; EMPTY_PIECE for region 0.
        starts_with_space: for each piece.
    """

    def __init__(self, vocabulary: Vocabulary, regions: Partition) -> None:
        self.vocabulary = vocabulary
        self._regions = regions
        first = np.unique(regions.labels, return_index=True)[1]
        self._region_characters = list(map(chr, regions.starts[first[1:]].tolist()))
        pieces = len(vocabulary.piece_ids) + np.arange(len(self._region_characters))
        self.region_pieces = np.append(EMPTY_PIECE, pieces)
        is_space = [character.isspace() for character in self._region_characters]
        self.starts_with_space = np.append(vocabulary.starts_with_space, is_space)

    @cached_property
    def decoder(self) -> Utf8Decoder:
        return Utf8Decoder(self.vocabulary, self._regions)

    @cached_property
    def texts(self) -> list[str]:
        """The text of each piece; for a region, its first character."""
        return [*self.vocabulary.piece_ids, *self._region_characters]

    @cached_property
    def boundary_classes(self) -> Array:
        """A label for each piece that says whether it begins, and ends, with a word character."""
        return np.array([2 * continues_word(t[:1]) + continues_word(t[-1:]) for t in self.texts])

    @cached_property
    def single_characters(self) -> Array:
        """The pieces that are one character long."""
        return np.flatnonzero([len(text) == 1 for text in self.texts])

    def has_regions(self, regions: Partition) -> bool:
        return all(map(np.array_equal, self._regions, regions))

    def list_piece_ids(self, text: str) -> list[int]:
        """Return the ids of a piece. A character that is a token and also a region has two."""
        ids = [self.vocabulary.piece_ids[text]] if text in self.vocabulary.piece_ids else []
        if text in self._region_characters:
            ids.append(int(self.region_pieces[self._region_characters.index(text) + 1]))
        return ids

    def translate_classes(self, classes: Array, coarser: "Alphabet") -> Array:
        """Return each piece's class, given the `classes` of an alphabet with larger regions."""
        regions = coarser._regions.label_text("".join(self._region_characters))
        piece_count = len(self.vocabulary.piece_ids)
        return np.concatenate([classes[:piece_count], classes[coarser.region_pieces[regions]]])

    def lift_scanner(self, scanner: Scanner, negated: bool) -> Automaton:
        """Return the minimal automaton that does to each piece what `scanner` does to its text."""
        symbols, encoding = self._assign_symbols(scanner)
        over_symbols = explore_scanner(scanner, symbols, negated)[0]
        if scanner.reads_characters:  # it is run over every piece, at a cost for each state
            over_symbols = over_symbols.minimize()
        return self._lift(over_symbols, encoding, np.arange(len(over_symbols))).minimize()

    def lift_counter(self, scanner: Scanner) -> CountAutomaton:
        """Like `lift_scanner`, for a scanner that counts."""
        symbols, encoding = self._assign_symbols(scanner)
        over_symbols, token_ends = explore_scanner(scanner, symbols)
        phases, state_phases = np.unique(token_ends[:, 0], return_inverse=True)
        lifted = self._lift(over_symbols.merge_classes(), encoding, phases)
        table = state_phases[lifted.table].astype(np.int32)
        increments = token_ends[lifted.table, 1]
        columns, merged = find_distinct_rows(np.concatenate([table, increments]).T)
        automaton = Automaton(
            table[:, columns],
            lifted.verdicts[phases],
            merged.take(lifted.classes),
            np.unique(lifted.clusters[phases], return_inverse=True)[1],
            lifted.ranks[phases],
        )
        return CountAutomaton(automaton, increments[:, columns], token_ends[phases, 2])

    def lift_pattern(self, over_symbols: Automaton, symbols: Partition) -> Automaton:
        """Return an automaton over pieces, given one over the `symbols` of each character."""
        strings = self.vocabulary.pieces
        region_symbols = symbols.label_text("".join(self._region_characters)).tolist()
        piece_symbols = dict(zip(self.region_pieces[1:].tolist(), region_symbols, strict=True))
        encoding = _Encoding(
            strings, symbols.label_text("".join(strings.characters)), piece_symbols
        )
        return self._lift(over_symbols, encoding, np.arange(len(over_symbols))).trim()

    def build_character_automaton(self, scanner: Scanner) -> tuple[Automaton, dict[str, int]]:
        """Return `scanner` as an automaton over characters, and each character's column in it."""
        symbols, encoding = self._assign_symbols(scanner)
        automaton = explore_scanner(scanner, symbols)[0].trim()
        characters = [*encoding.strings.characters, *self._region_characters]
        columns = automaton.classes[[*encoding.character_symbols, *encoding.piece_symbols.values()]]
        return automaton, dict(zip(characters, columns.tolist(), strict=True))

    def _assign_symbols(self, scanner: Scanner) -> tuple[list[Symbol], _Encoding]:
        vocabulary = self.vocabulary
        numbers: dict[Symbol, int] = {}

        def get_number(symbol: Symbol) -> int:
            return numbers.setdefault(symbol, len(numbers))

        regions = enumerate(self._region_characters, len(vocabulary.piece_ids))
        piece_symbols = {piece: get_number(scanner.get_symbol(text)) for piece, text in regions}
        if scanner.reads_characters:
            strings = vocabulary.pieces
            unnamed = {kind: get_number(scanner.get_unnamed_symbol(kind)) for kind in KINDS}
            symbols = [
                get_number(scanner.get_symbol(c)) if c in scanner.keys else unnamed[get_kind(c)]
                for c in strings.characters
            ]
        else:
            strings = vocabulary.shapes
            symbols = [get_number(scanner.get_unnamed_symbol(kind)) for kind in strings.characters]
            for text in scanner.keys:
                if text in vocabulary.piece_ids:
                    piece_symbols[vocabulary.piece_ids[text]] = get_number(scanner.get_symbol(text))
        return list(numbers), _Encoding(strings, np.array(symbols), piece_symbols)

    def _lift(self, over_symbols: Automaton, encoding: _Encoding, sources: Array) -> Automaton:
        """Return `over_symbols` with a table over pieces, which has a row for each of `sources`."""
        strings, character_symbols, piece_symbols = encoding
        table = over_symbols.table
        columns = over_symbols.classes
        maps, piece_maps = strings.compute_state_maps(table, columns[character_symbols], sources)
        if strings is self.vocabulary.shapes:
            piece_maps = piece_maps.take(self.vocabulary.piece_shapes)
        classes = np.append(piece_maps, np.zeros(len(self._region_characters), int))
        classes[list(piece_symbols)] = maps.shape[1] + columns[list(piece_symbols.values())]
        # Maps that only a prefix of a piece has would keep states alive that no token reaches.
        is_used = np.bincount(classes, minlength=maps.shape[1] + table.shape[1]) > 0
        table = np.concatenate([maps, table[sources]], 1)[:, is_used]
        return replace(
            over_symbols, table=table, classes=(is_used.cumsum(dtype=np.int32) - 1).take(classes)
        )
