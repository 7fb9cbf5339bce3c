"""Threads, long runs, and input past the limits."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import pytest
import torch
from PIL import Image

import pc_core
import tiramisu
from gelato import Contains, InOrder, Json, Regex, TooLarge, Words
from gelato.constraints import All
from tests.gelato.toys import make_steered_model
from tests.hmms import random_hmm
from tests.tiramisu.toys import QUICK, pipeline, waves


@pytest.fixture
def lm():
    return make_steered_model()


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    model = pipeline()
    guide = tiramisu.distill(model, tmp_path_factory.mktemp("guide"), **QUICK | {"samples": 16})
    return tiramisu.load(model, guide=guide)


def assert_as_if_alone(jobs):
    """The jobs run together first, so that they race to fill any cache."""
    interval, state = sys.getswitchinterval(), torch.get_rng_state()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(lambda job: job(), jobs))
    finally:
        sys.setswitchinterval(interval)
    assert together == [job() for job in jobs]
    assert torch.equal(state, torch.get_rng_state())


def test_threads_share_a_language_model(lm):
    def through_transformers(constraint):
        inputs = lm.tokenizer(["The dog saw", "A"], return_tensors="pt", padding=True)
        processors = [lm.processor(constraint, inputs, 8)]
        return lm.model.generate(**inputs, max_new_tokens=8, logits_processor=processors).tolist()

    ways = (
        partial(lm.generate, max_new_tokens=8, num_beams=4),
        partial(lm.generate, n=3, max_new_tokens=8, do_sample=True, seed=1),
        partial(lm.posterior, particles=4, max_new_tokens=8, seed=1),
        through_transformers,
    )
    constraints = Contains("run", inflect=True), InOrder("cat", "dog"), Regex(" [a-z]+")
    assert_as_if_alone([partial(way, c) for way in ways for c in constraints])


def test_a_users_call_of_the_tokenizer_does_not_cut_a_prompt(lm, monkeypatch):
    expected = lm.generate(Contains("cat"), "The dog saw a mat", max_new_tokens=4)
    settle = type(lm.tokenizer).set_truncation_and_padding

    def interrupted(*args, **kwargs):
        settle(*args, **kwargs)
        lm.tokenizer.backend_tokenizer.enable_truncation(1)  # as another thread may, just then

    monkeypatch.setattr(type(lm.tokenizer), "set_truncation_and_padding", interrupted)
    assert lm.generate(Contains("cat"), "The dog saw a mat", max_new_tokens=4) == expected


def test_threads_share_a_painter(painter):
    photo = Image.fromarray(waves(16, 16, 0))
    boxes = [(left % 2, 2, 9, 9) for left in range(6)]
    jobs = [partial(painter.inpaint, photo, box, seed=i, steps=2) for i, box in enumerate(boxes)]
    assert_as_if_alone(jobs)


def test_threads_share_circuits_and_hmms():
    rows = torch.randint(2, (200, 12), generator=torch.Generator().manual_seed(0))
    circuit, hmm = pc_core.hclt(rows, latents=4), random_hmm(0, 4, 9, sparse=True)
    gappy = rows.float().where(rows.roll(1, 0) > 0, torch.nan)
    queries = (
        lambda n: circuit.log_prob(gappy[:n]),
        lambda n: circuit.marginals(gappy[:n]),
        lambda n: circuit.sample(n, gappy[n], seed=n),
        lambda n: hmm.smooth(rows[:n]),
        lambda n: hmm.sample(n, 8, seed=n),
    )
    assert_as_if_alone([lambda q=q, n=n: q(n).tolist() for q in queries for n in (5, 50, 99, 150)])


def test_memory_stays_flat_over_differing_constraints(lm):
    def objects_after(numbers):
        for number in numbers:
            lm.generate(Contains(f"a{number}") & Words(1, 9), max_new_tokens=6, num_beams=1)
        lm.compiler.clear_cache()  # its own bound is tested elsewhere
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(10, 20))
    assert objects_after(range(20, 60)) - before < 40


def numbered(count):
    return [f"w{number}" for number in range(count)]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: All.of(*map(Contains, numbered(257))), "limit of 256"),
        (lambda: Contains(*numbered(10_001)), "limit of 10,000"),
        (lambda: Json({"type": "string"}) | InOrder(*numbered(10_001)), "limit of 10,000"),
        (
            lambda: reduce(lambda c, w: (c | Words(1)) & Contains(w), numbered(600), Words(2)),
            "nested",
        ),
    ],
)
def test_constraints_past_a_limit_are_refused(lm, make, limit):
    with pytest.raises(TooLarge, match=limit):
        lm.generate(make())


def test_many_alternatives_and_many_bans_are_within_the_limits(lm):
    constraint = Contains(*numbered(1000)) & All.of(*(~Contains(w) for w in numbered(300)))
    (result,) = lm.generate(constraint, max_new_tokens=8, num_beams=1)
    assert constraint.holds(result.text)


def test_huge_prompts_and_results_are_refused(lm, painter):
    with pytest.raises(ValueError, match="characters does not fit"):
        lm.generate(Contains("cat"), "a " * 10**6)
    with pytest.raises(ValueError, match="400,000,000 pixels"):
        painter.inpaint(Image.new("L", (1000, 1000)), "left", n=401)
