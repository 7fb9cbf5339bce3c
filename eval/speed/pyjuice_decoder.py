"""PyJuice's constrained decoder, driven the way its documentation drives it beside a model."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from eval.speed.steering import PeerAutomaton, Scorer, ScorerFactory, encode_forms
from eval.speed.workload import TOKEN_COUNT
from pc_core import HMM

# Its conditionals multiply in bfloat16 by default; the option also scores tokens in bfloat16.
_SETTINGS: dict[str, dict[str, bool]] = {
    "default options": {},
    "allow_bf16_params": {"allow_bf16_params": True},
}


class PyJuiceLookahead:
    """A `Peer`. Compiling the circuit and the constraint is outside the scorers."""

    def __init__(self, hmm: HMM, tokenizer: Any) -> None:
        if hmm.device.type != "cuda":
            raise RuntimeError(f"PyJuice needs a CUDA device, not {hmm.device}")
        import pyjuice
        from pyjuice import constraints
        from pyjuice.constraints.inference.dfa_exact.kernels.c import get_prefix_module

        # Without nvcc it falls back to slower kernels, with no warning.
        self._caveat = "" if get_prefix_module() is not None else ", WITHOUT its CUDA extension"
        self._tokenizer = tokenizer
        root = pyjuice.structures.HMM(
            TOKEN_COUNT,
            hmm.states,
            hmm.vocab_size,
            alpha=hmm.transition.to_dense().contiguous().cpu(),
            beta=hmm.emission.to_dense().contiguous().cpu(),
            gamma=hmm.initial.cpu(),
        )
        self._circuit = pyjuice.compile(root, verbose=False)
        self._circuit.to(hmm.device)
        anything = constraints.DFA.anything(hmm.vocab_size)
        self._unconstrained = constraints.compile(anything, self._circuit)

    def compile_keywords(self, words: list[str]) -> tuple[PeerAutomaton, dict[str, ScorerFactory]]:
        from pyjuice import constraints

        dfa = build_automaton(self._tokenizer, words)
        constrained = constraints.compile(dfa, self._circuit)
        factories: dict[str, ScorerFactory] = {
            name + self._caveat: partial(self._open_scorer, constrained, options)
            for name, options in _SETTINGS.items()
        }
        arrays = (tensor.numpy() for tensor in (dfa.delta, dfa.accept, dfa.token_class))
        return PeerAutomaton(*arrays), factories

    @contextmanager
    def _open_scorer(
        self, constrained: Any, options: dict[str, bool], texts: Tensor, logits: Tensor
    ) -> Iterator[Scorer]:
        """A new decoder keeps no values of an earlier one, so it computes its tables anew."""
        host_texts = texts.cpu()  # it matches rows on the host, and would wait for each copy
        with (
            torch.no_grad(),
            constrained.decoder(**options) as decoder,
            self._unconstrained.decoder(**options) as prior_decoder,
        ):

            def score_position(position: int) -> Tensor:
                prefixes = host_texts[:, :position]
                posterior: Tensor = decoder.conditional(prefixes, targets=[position])
                prior: Tensor = prior_decoder.conditional(prefixes, targets=[position])
                # Every token has a positive prior, so an infeasible one stays at -inf.
                return (posterior - prior).add_(logits).log_softmax(1)

            yield score_position


def build_automaton(tokenizer: Any, words: list[str]) -> Any:
    """Return the minimal DFA for the inflected words, each after a space. It starts in state 0."""
    from pyjuice.constraints import DFA

    parts = (DFA.contains(encode_forms(tokenizer, word), len(tokenizer)) for word in words)
    return reduce(operator.and_, parts).automaton().minimize()
