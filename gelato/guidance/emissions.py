"""Passes over an HMM's emissions in which each token is weighted by its class."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pc_core.devices import linear
from pc_core.kernels import runs_kernels
from pc_core.matrices import Matrix, SparseRankOne, offsets_of, sum_rows

_CHUNK_ENTRIES = 2**20
# Dense emissions take one product for each class of at least this many tokens.
_MIN_LARGE_CLASS = 32


class ClassEmissions(ABC):
    """The emissions B [H, V], with each token in a class.

    Attributes:
        totals: W[c, h], the probability that hidden state h emits a token of class c.
    """

    totals: Tensor

    @abstractmethod
    def compute_sums(
        self, beliefs: Tensor, weighted: Tensor, class_edges: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return sum_h a[b,h] B[h,v] G[b,edge(b,v),h], and the same without G, both [V, rows].

        Args:
            beliefs: a, [rows, H].
            weighted: a * G, [rows, edges, H].
            class_edges: the edge that each class takes in each row, [rows, classes].
        """

    @abstractmethod
    def get_columns(self, tokens: Tensor) -> Tensor:
        """Return B[:, v] for each of `tokens`, [tokens, H], without waiting for the device."""


def create_class_emissions(
    emission: Matrix, token_classes: Tensor, class_count: int
) -> ClassEmissions:
    """Return the fastest implementation for `emission` [H, V] and `token_classes` [V]."""
    if isinstance(emission, SparseRankOne):
        return SparseEmissions(emission, token_classes, class_count)
    is_large = emission.numel() > _CHUNK_ENTRIES and emission.T.is_contiguous()
    if is_large and emission.dtype == torch.float32 and runs_kernels(emission.device):
        return TensorCoreEmissions(emission, token_classes, class_count)
    return DenseEmissions(emission, token_classes, class_count)


class SparseEmissions(ClassEmissions):
    """Works on the (class, state) pairs that have an entry, which are few for most classes.

    The rank-one term is one more state, so that a single sparse product gives both sums.
    """

    def __init__(self, emission: SparseRankOne, token_classes: Tensor, class_count: int) -> None:
        self._by_token = emission.T
        self._row_weights = emission.row_weights
        self._entries = entries = emission.T.with_rank_one_as_column
        width = emission.shape[0] + 1
        codes = token_classes.index_select(0, entries.rows).mul_(width).add_(entries.columns)
        # A GPU adds in any order, which in float64 does not show.
        values = entries.values if codes.is_cpu else entries.values.double()
        totals = values.new_zeros(class_count * width).index_add_(0, codes, values)
        # Pair 0 is kept in any case, for the entries whose pair has only zeros.
        pairs = pad(totals[1:].nonzero()[:, 0] + 1, (1, 0))
        numbers = torch.zeros_like(totals, dtype=torch.int32)
        numbers[pairs] = torch.arange(len(pairs), dtype=torch.int32, device=codes.device)
        self._entry_pairs = numbers.index_select(0, codes)
        self._pair_classes = pairs // width
        self._pair_states = (pairs % width)[:, None]
        totals = totals.to(emission.dtype).view(class_count, width)
        self.totals = torch.addr(totals[:, :-1], totals[:, -1], emission.row_weights)
        longest = max(1, int(self._by_token.offsets.diff().max()))
        self._positions = torch.arange(longest, device=codes.device)

    def compute_sums(
        self, beliefs: Tensor, weighted: Tensor, class_edges: Tensor
    ) -> tuple[Tensor, Tensor]:
        row_count, edge_count, _ = weighted.shape
        weighted = self._append_rank_one(weighted)
        first_edges = torch.arange(0, row_count * edge_count, edge_count, device=beliefs.device)
        starts = ((class_edges.T + first_edges) * weighted.shape[2]).contiguous()
        by_pair = weighted.take(starts.index_select(0, self._pair_classes).add_(self._pair_states))
        by_state = self._append_rank_one(beliefs).T.contiguous()
        table = torch.cat([by_pair, by_state.index_select(0, self._pair_states[:, 0])], 1)
        sums = sum_rows(table, self._entry_pairs, self._entries.offsets, self._entries.values)
        joint, marginal = sums.tensor_split(2, 1)
        return joint, marginal

    def get_columns(self, tokens: Tensor) -> Tensor:
        matrix = self._by_token
        columns = torch.outer(matrix.row_weights[tokens], matrix.column_weights)
        if not len(matrix.values):
            return columns
        entries = matrix.offsets[tokens, None] + self._positions
        is_entry = entries < matrix.offsets[tokens + 1, None]
        entries.clamp_(max=len(matrix.values) - 1)
        return columns.scatter_add_(
            1, matrix.columns.take(entries), matrix.values.take(entries) * is_entry
        )

    def _append_rank_one(self, weights: Tensor) -> Tensor:
        return torch.cat([weights, (weights @ self._row_weights)[..., None]], -1)


class DenseEmissions(ClassEmissions):
    """Reads each token's emissions once, in chunks of one class that stay in the cache.

    The tokens of all small classes share one product, with every edge.
    """

    def __init__(self, emission: Tensor, token_classes: Tensor, class_count: int) -> None:
        self._by_token = emission.T
        order = token_classes.argsort(stable=True)
        sizes = torch.bincount(token_classes, minlength=class_count)
        self.totals = sum_rows(self._by_token, order, offsets_of(sizes))
        is_large = sizes >= _MIN_LARGE_CLASS
        self._large_classes = is_large.nonzero()[:, 0]
        self._large_sizes = sizes[is_large]
        self._large_tokens = order[is_large[token_classes[order]]]
        self._small_tokens = (~is_large[token_classes]).nonzero()[:, 0]
        self._small_classes = token_classes[self._small_tokens]
        self._small_emissions = self._by_token.index_select(0, self._small_tokens)
        chunk_size = max(1, _CHUNK_ENTRIES // emission.shape[0]) if order.is_cpu else len(order)
        groups = self._large_tokens.split(self._large_sizes.tolist())
        self._chunks = [group.split(chunk_size) for group in groups]

    def compute_sums(
        self, beliefs: Tensor, weighted: Tensor, class_edges: Tensor
    ) -> tuple[Tensor, Tensor]:
        row_count, edge_count, _ = weighted.shape
        first_edges = torch.arange(0, row_count * edge_count, edge_count, device=beliefs.device)
        choices = class_edges.T + first_edges
        weighted = weighted.flatten(0, 1)
        sums = self._sum_large_classes(beliefs, weighted, choices[self._large_classes])
        joint = linear(self._small_emissions, weighted).gather(1, choices[self._small_classes])
        sums[self._small_tokens] = torch.cat([joint, linear(self._small_emissions, beliefs)], 1)
        joint, marginal = sums.tensor_split(2, 1)
        return joint, marginal

    def get_columns(self, tokens: Tensor) -> Tensor:
        return self._by_token[tokens]

    def _sum_large_classes(self, beliefs: Tensor, weighted: Tensor, choices: Tensor) -> Tensor:
        """Return both sums [V, 2 * rows], given each large class's rows of `weighted`."""
        sums = beliefs.new_empty(len(self._by_token), 2 * len(beliefs))
        for chosen, chunks in zip(choices, self._chunks, strict=True):
            weights = torch.cat([weighted[chosen], beliefs])
            for tokens in chunks:
                sums[tokens] = linear(self._by_token.index_select(0, tokens), weights)
        return sums


class TensorCoreEmissions(DenseEmissions):
    """The same, with all large classes in one Triton kernel."""

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor]:
        """The tokens [blocks, BLOCK_TOKENS], padded with -1, and the large class of each block."""
        from gelato.guidance.dense_kernel import BLOCK_TOKENS

        sizes = self._large_sizes
        block_counts = (sizes + BLOCK_TOKENS - 1) // BLOCK_TOKENS
        classes = torch.repeat_interleave(block_counts)
        shifts = (offsets_of(block_counts) * BLOCK_TOKENS - offsets_of(sizes))[:-1]
        indices = torch.arange(len(self._large_tokens), device=sizes.device)
        tokens = sizes.new_full((len(classes), BLOCK_TOKENS), -1)
        tokens.view(-1)[indices + shifts.repeat_interleave(sizes)] = self._large_tokens
        return tokens, classes

    def _sum_large_classes(self, beliefs: Tensor, weighted: Tensor, choices: Tensor) -> Tensor:
        from gelato.guidance.dense_kernel import compute_sums

        return compute_sums(self._by_token, *self._blocks, beliefs, weighted, choices.contiguous())
