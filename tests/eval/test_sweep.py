import pytest
from transformers import GPT2Config

from eval.speed import stand_in
from eval.sweep import text
from eval.sweep.cases import Case
from gelato import TooLarge


def test_a_row_has_a_time_for_each_size_up_to_a_refusal():
    visited_sizes = set()

    def create_task(size):
        def run_task():
            visited_sizes.add(size)
            if size > 100:
                raise TooLarge("too large")

        return run_task

    name, sizes, *times, _ = Case("words", (1, 10, 100), create_task).measure_row()
    assert (name, sizes, visited_sizes) == ("words", "1 / 10 / 100", {1, 10, 100})
    assert [time.split()[1] for time in times] == ["ms"] * 3
    assert Case("words", (1, 10, 1000), create_task).measure_row()[4].startswith("refused in")


@pytest.mark.filterwarnings("ignore:.*guide")
@pytest.mark.parametrize("create_cases", [text.create_decoding_cases, text.create_feature_cases])
def test_every_text_case_runs_at_its_smallest_size(create_cases, tmp_path, monkeypatch):
    stand_in.create_tokenizer(GPT2Config().vocab_size).save_pretrained(tmp_path / "tokenizer")
    monkeypatch.setattr(text, "MODEL", tmp_path / "tokenizer")
    for case in create_cases(tmp_path):
        assert case.create_task(case.sizes[0])() is not None, case.name
