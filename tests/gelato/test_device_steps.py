"""What a steering step costs on an accelerator, counted on the fake device."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gelato import Contains, Regex, Sentences, SteeredModel, Words
from gelato.config.generation import GenerationConfig
from gelato.decoding.decoder import Job
from gelato.decoding.sampling import SYNC_INTERVAL, SamplingDecoder
from pc_core.random import make_generator
from tests.fake_cuda import DEVICE, FakeCudaTensor, use_fake_cuda
from tests.gelato.toys import make_byte_level_tokenizer, make_steered_model, make_tiny_model
from tests.hmms import random_hmm
from tests.test_gpu_readiness import assert_replay_matches_eager

KINDS = {
    "keywords": lambda index: Contains(f"é{index}") & Contains("cat") & Sentences(1),
    "counts": lambda index: Contains("dog") & Words(10, 40 + index) & Sentences(2, 5),
    "format": lambda index: Regex(f"[a-z ]{{10,}}:{index}"),
}


def list_mixed_constraints(count):
    return [list(KINDS.values())[index % len(KINDS)](index) for index in range(count)]


class OperationCounter(TorchDispatchMode):
    """Counts the operations, and among them the copies from the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.upload_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.counts[func] += 1
        is_host_data = bool(args) and type(args[0]) is torch.Tensor and args[0].ndim > 0
        self.upload_count += is_host_data and isinstance(result, FakeCudaTensor)
        return result


def count_step_operations(lm, constraints, do_sample):
    """Return the operations of the steps up to the first synchronization, after the first."""
    config = GenerationConfig(48, do_sample=do_sample, num_beams=1, no_repeat_ngram_size=3)
    jobs = [Job(each, 1) for each in lm._requests.create_requests(constraints, "The", config)]
    decoder = SamplingDecoder(jobs, lm.guide, make_generator(0, DEVICE))
    log_probs = torch.zeros(len(jobs), len(lm.vocabulary), device=DEVICE, dtype=lm.guide.dtype)
    decoder.step(log_probs)
    round_trips = FakeCudaTensor.round_trips
    with OperationCounter() as counter:
        for _ in range(min(4, SYNC_INTERVAL - 2)):
            decoder.step(log_probs)
    assert (FakeCudaTensor.round_trips - round_trips, counter.upload_count) == (0, 0)
    return counter.counts


@pytest.mark.parametrize(
    ("kind", "do_sample", "sparse"),
    [
        ("keywords", True, True),
        ("keywords", False, False),
        ("counts", False, True),
        ("format", True, True),
    ],
)
def test_a_step_never_waits_and_costs_the_same_for_64_constraints(kind, do_sample, sparse):
    tokenizer = make_byte_level_tokenizer()
    with use_fake_cuda():
        guide = random_hmm(0, 4, len(tokenizer), sparse)
        lm = SteeredModel(make_tiny_model(tokenizer).to(DEVICE), tokenizer, guide)
        one, many = (
            count_step_operations(lm, [KINDS[kind](row % count) for row in range(64)], do_sample)
            for count in (1, 64)
        )
    assert one == many
    assert one.total() > 100


def test_replayed_steps_give_the_plain_results(monkeypatch):
    def run_sampling():
        lm = make_steered_model()
        batch = lm.generate(
            list_mixed_constraints(3), "The", 2, 40, do_sample=True, seed=0, weight=0.3
        )
        return [token for results in batch for result in results for token in result.token_ids]

    assert_replay_matches_eager(monkeypatch, run_sampling)
