"""EM's throughput, on text drawn from the bundled guide."""

from collections.abc import Iterator

import torch

from eval.speed import ctrlg_peer
from eval.speed.figures import Figure
from eval.speed.workload import TOKEN_COUNT, load_bundled_guide
from eval.timing import time_call
from pc_core import HMM

_STATE_COUNT = 1024
_SPLIT_SIZES = [8192, 1024]
_EPOCHS = 3
_PEER_SEQUENCES = 1024
_PEER_BATCH_SIZES = 32, 128, 512


def measure_em(device: torch.device, runs_ctrlg: bool) -> Iterator[Figure]:
    """Time the whole of `HMM.fit` against Ctrl-G's E-step, at its best batch size."""
    guide = load_bundled_guide(device)
    train, valid = guide.sample(sum(_SPLIT_SIZES), TOKEN_COUNT, seed=0).split(_SPLIT_SIZES)
    initial_hmm = HMM.random(_STATE_COUNT, guide.vocab_size, seed=0, device=device)

    def fit_hmm(exact: bool) -> tuple[float, float]:
        hmm = HMM(initial_hmm.initial, initial_hmm.transition, initial_hmm.emission)
        seconds, _ = time_call(
            lambda: hmm.fit(train, epochs=_EPOCHS, batch_size=512, exact=exact, progress=False)
        )
        return _EPOCHS * train.numel() / seconds, float(hmm.log_prob(valid).sum()) / valid.numel()

    _, exact_score = fit_hmm(exact=True)
    rate, score = fit_hmm(exact=False)
    peer_rate = None
    if runs_ctrlg:
        checkpoint = ctrlg_peer.create_checkpoint(initial_hmm, guide.vocab_size - 1)
        peer_rate = max(
            ctrlg_peer.measure_e_step_rate(checkpoint, train[:_PEER_SEQUENCES], size)
            for size in _PEER_BATCH_SIZES
        )
    note = f"held-out {score:.4f} nats a token; {exact_score:.4f} in float32"
    yield Figure(f"EM, {_STATE_COUNT:,} states", rate, peer_rate, "tokens/s", note)
