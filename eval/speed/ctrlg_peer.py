"""Ctrl-G, driven the way its own tutorial drives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eval.speed.steering import PeerAutomaton, Scorer, ScorerFactory, encode_forms
from eval.speed.workload import TOKEN_COUNT
from eval.timing import time_call
from gelato.arrays import find_distinct_rows
from pc_core import HMM

AVAILABLE = find_spec("ctrlg") is not None


class CtrlGLookahead:
    """A `Peer`."""

    def __init__(self, hmm: HMM, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._checkpoint = create_checkpoint(hmm, tokenizer.eos_token_id)

    def compile_keywords(self, words: list[str]) -> tuple[PeerAutomaton, dict[str, ScorerFactory]]:
        graph, module = build_automaton(self._tokenizer, words)
        module = module.to(self._checkpoint.beta.device)

        @contextmanager
        def open_scorer(texts: Tensor, logits: Tensor) -> Iterator[Scorer]:
            host_texts = texts.cpu()  # it reads the tokens on the host
            with _use_ctrlg() as ctrlg:
                processor = ctrlg.ConstraintLogitsProcessor(
                    self._checkpoint, module, TOKEN_COUNT, TOKEN_COUNT, prompt_ids=[]
                )
                yield lambda position: processor(host_texts[:, :position], logits)

        return tabulate_graph(graph), {"default options": open_scorer}


def create_checkpoint(hmm: HMM, end_token: int) -> Any:
    with _use_ctrlg() as ctrlg, hmm.device:
        model = ctrlg.HMM(hmm.states, hmm.vocab_size, end_token)
        log_emission = hmm.emission.to_dense().log().contiguous()
        model.update_params(hmm.transition.to_dense(), log_emission, hmm.initial.log())
        return model


def build_automaton(
    tokenizer: Any, words: list[str], word_range: tuple[int, int] | None = None
) -> tuple[dict[str, Any], Any]:
    """Return the graph and the module for the inflected words, each after a space."""
    size = len(tokenizer)
    with _use_ctrlg() as ctrlg:
        builder = ctrlg.AhoCorasickBuilder(size)
        graphs = [builder.build(encode_forms(tokenizer, word)) for word in words]
        if word_range:
            graphs.append(ctrlg.WordCountBuilder(tokenizer, size).build(*word_range))
        graph = ctrlg.DFA_prod(graphs, mode="intersection")
        return graph, ctrlg.DFAModel(graph, size)


def tabulate_graph(graph: dict[str, Any]) -> PeerAutomaton:
    """Convert a graph whose edges are (source, target, token mask [V])."""
    indices = {graph["initial_state"]: 0}
    for source, target, _ in graph["edges"]:
        for state in source, target:
            indices.setdefault(state, len(indices))
    table = np.zeros((len(indices), len(graph["edges"][0][2])), np.int32)
    for source, target, token_mask in graph["edges"]:
        table[indices[source], token_mask] = indices[target]
    columns, token_classes = find_distinct_rows(table.T)
    is_accepting = np.array([state in graph["accept_states"] for state in indices])
    return PeerAutomaton(table[:, columns], is_accepting, token_classes)


def measure_e_step_rate(checkpoint: Any, tokens: Tensor, batch_size: int) -> float:
    """Return the tokens a second of the E-step alone; Ctrl-G takes its M-step rarely."""
    state_count, vocab_size = checkpoint.beta.shape
    shapes = (state_count, state_count), (vocab_size + 1, state_count), (state_count,)
    flows = [torch.zeros(shape, device=tokens.device) for shape in shapes]

    def accumulate_flows(data: Tensor) -> None:
        for batch in data.split(batch_size):
            checkpoint.backward(batch, checkpoint.forward(batch), *flows)

    with _use_ctrlg():
        accumulate_flows(tokens[:batch_size])
        return tokens.numel() / time_call(lambda: accumulate_flows(tokens))[0]


@contextmanager
def _use_ctrlg() -> Iterator[Any]:
    """Yield the package, with the matrix precision that it sets on import in force for it alone."""
    previous_precision = torch.get_float32_matmul_precision()
    try:
        import ctrlg

        torch.set_float32_matmul_precision("high")
        with torch.no_grad():
            yield ctrlg
    finally:
        torch.set_float32_matmul_precision(previous_precision)
