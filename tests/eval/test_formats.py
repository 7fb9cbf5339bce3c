import numpy as np
import pytest

import gelato
from eval.formats.__main__ import format_report
from eval.formats.cases import CASES
from eval.formats.extraction import Record, count_correct_fields
from eval.formats.peers import MaskProcessor
from eval.formats.runner import PLAIN, compute_tight_budget, run_case
from eval.particles import compare_methods, estimate_effective_size
from tests.gelato.test_models import TEMPLATE
from tests.gelato.toys import make_byte_level_tokenizer, make_tiny_model


def allow_token(bitmask, token):
    bitmask.view(np.uint8)[0, token // 8] = 1 << token % 8


@pytest.fixture(scope="module")
def lm():
    tokenizer = make_byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return gelato.SteeredModel(make_tiny_model(tokenizer), tokenizer, "none")


@pytest.mark.parametrize("name", ["colour", "primes"])
def test_our_texts_are_valid_and_a_mask_processor_writes_what_it_allows(lm, name):
    (case,) = (case for case in CASES if case.name == name)
    token = lm.tokenizer.convert_tokens_to_ids("x")

    peers = {
        "only x": lambda _: MaskProcessor(
            lambda bitmask: allow_token(bitmask, token), lambda _: None
        )
    }
    budget = compute_tight_budget(lm, case)
    runs = {run.method: run for run in run_case(lm, peers, case, budget, runs_beams=True)}
    assert "| only x | 0 of 1 |" in format_report(list(runs.values()))
    assert runs.pop("only x").text == "x" * budget
    assert [run.valid for run in runs.values() if run.method != PLAIN] == [True] * 3


def test_extraction_counts_the_correct_fields_of_each_method(lm):
    record = Record("Oslo, 3", {"city": "Oslo", "count": 3})
    assert record.count_correct('{"city": " oslo", "count": 3}') == 2
    assert record.count_correct('{"city": "Oslo", "count": 3') == 0

    def force_one_correct_field(case):
        text = '{"city": "Oslo", "count": 4}'
        tokens = iter([*lm.tokenizer.encode(text), lm.tokenizer.eos_token_id])
        return MaskProcessor(lambda bitmask: allow_token(bitmask, next(tokens)), lambda _: None)

    counts = count_correct_fields(lm, {"forced": force_one_correct_field}, [record])
    assert list(counts) == ["`lm.generate`", "forced"]
    assert counts["forced"] == 1


def test_the_effective_size_of_rejection_sampling_is_the_number_accepted():
    accepted = np.random.default_rng(0).binomial(10**5, 5e-4, 4000)
    assert estimate_effective_size(np.log(accepted)) == pytest.approx(50, rel=0.1)


def test_particles_are_compared_with_rejection(lm):
    rows = list(compare_methods({"one state": lm}, gelato.Contains("cat"), 8, 3, 4))
    assert [row[0] for row in rows] == ["one state", "rejection"]
    assert float(rows[0][3]) > float(rows[1][3]) > 0
