"""Runs an automaton over characters on a whole vocabulary at once."""

import numpy as np

from gelato.arrays import Array, to_row_keys
from gelato.limits import check_size

_CHUNK_ENTRIES = 2**20


class StringTable:
    """Strings stored position by position, longest first.

    Attributes:
        characters: the distinct characters of `strings`.
    """

    def __init__(self, strings: list[str]) -> None:
        lengths = np.array([len(string) for string in strings])
        points = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
        alphabet, letters = np.unique(points, return_inverse=True)
        self.characters = [chr(point) for point in alphabet.tolist()]
        self._order = np.argsort(-lengths, kind="stable")
        starts = (lengths.cumsum() - lengths)[self._order]
        self._columns = [letters[starts[: (lengths > i).sum()] + i] for i in range(lengths.max())]

    def compute_state_maps(
        self, table: Array, symbols: Array, sources: Array
    ) -> tuple[Array, Array]:
        """Run each string from several states.

        Strings far outnumber the distinct maps between states, so each map is extended by each
        symbol only once.

        Args:
            table: the automaton's transitions, [states, symbols].
            symbols: the symbol of each of `characters`.
            sources: the states to start from.

        Returns:
            The distinct maps [sources, maps], and the index of each string's map.
        """
        state_count, width = table.shape
        by_symbol = table.T.ravel()
        maps = [sources.astype(table.dtype)]
        numbers = {maps[0].tobytes(): 0}
        extensions = np.full(width, -1)
        current = np.zeros(len(self._order), np.int64)
        for column in self._columns:
            keys = current[: len(column)] * width + symbols[column]
            new_keys = np.unique(keys[extensions[keys] < 0])
            chunk_size = max(1, _CHUNK_ENTRIES // len(sources))
            for start in range(0, len(new_keys), chunk_size):
                chunk = new_keys[start : start + chunk_size]
                prefixes = np.array([maps[index] for index in (chunk // width).tolist()])
                extended = by_symbol.take(prefixes + (chunk % width * state_count)[:, None])
                known_count = len(maps)
                extensions[chunk] = [
                    numbers.setdefault(key, len(numbers)) for key in to_row_keys(extended)
                ]
                distinct, indices = np.unique(extensions[chunk], return_index=True)
                maps += list(extended[indices[distinct >= known_count]])
                check_size(len(sources), len(maps))
            current[: len(column)] = extensions[keys]
            extensions = np.append(extensions, np.full(len(maps) * width - len(extensions), -1))
        return np.stack(maps, 1), self._restore_order(current)

    def compute_targets(self, table: Array, symbols: Array, state: int) -> Array:
        """Return the state that each string leads to from `state`; the arguments are as above."""
        current = np.full(len(self._order), state)
        for column in self._columns:
            active = current[: len(column)]
            active[:] = table.take(active * table.shape[1] + symbols.take(column))
        return self._restore_order(current)

    def _restore_order(self, values: Array) -> Array:
        ordered = np.empty_like(values)
        ordered[self._order] = values
        return ordered
