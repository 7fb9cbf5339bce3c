"""Small random HMMs, and their probabilities by enumeration in float64."""

import itertools

import numpy as np
import torch

from pc_core import HMM, SparseRankOne


def random_matrix(rng, rows, columns, sparse):
    if not sparse:
        return torch.tensor(rng.dirichlet(np.ones(columns), rows))
    entries = rng.random((rows, columns)) * (rng.random((rows, columns)) < 0.4)
    backoff = rng.random(rows) * 0.3 + 0.01
    totals = entries.sum(1) + backoff
    row, column = entries.nonzero()
    values = entries[row, column] / totals[row]
    parts = row, column, values, backoff / totals, rng.dirichlet(np.ones(columns))
    return SparseRankOne(*map(torch.tensor, parts))


def random_hmm(seed, states, vocab_size, sparse=False):
    rng = np.random.default_rng(seed)
    return HMM(
        rng.dirichlet(np.ones(states)),
        random_matrix(rng, states, states, sparse),
        random_matrix(rng, states, vocab_size, sparse),
    )


def as_array(matrix):
    if isinstance(matrix, torch.Tensor):
        return matrix.double().numpy()
    array = np.outer(matrix.row_weights, matrix.column_weights)
    np.add.at(array, (matrix.rows.numpy(), matrix.columns.numpy()), matrix.values.numpy())
    return array


def parameters(hmm):
    return [as_array(part) for part in (hmm.initial, hmm.transition, hmm.emission)]


def joint(hmm, tokens):
    """p(path, tokens) for every path of states; a token of -1 is not observed."""
    initial, transition, emission = parameters(hmm)
    return {
        path: initial[path[0]]
        * np.prod([transition[a, b] for a, b in itertools.pairwise(path)])
        * np.prod([emission[h, v] for h, v in zip(path, tokens, strict=True) if v >= 0])
        for path in itertools.product(range(hmm.states), repeat=len(tokens))
    }


def posterior(hmm, tokens):
    result = np.zeros((len(tokens), hmm.states))
    for path, probability in joint(hmm, tokens).items():
        result[range(len(tokens)), path] += probability
    return result / result.sum(1, keepdims=True)
