import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

for module in "matplotlib", "peft", "pycocoevalcap", "rouge_score", "spacy":
    pytest.importorskip(module)

from eval.commongen import models, training  # noqa: E402
from eval.commongen.__main__ import main  # noqa: E402
from eval.commongen.curriculum import (  # noqa: E402
    build_curriculum,
    convert_to_simple_present,
    normalize_sentence,
)
from eval.commongen.scoring import compute_coverage, compute_scores  # noqa: E402
from eval.commongen.sets import ConceptSet, load_sets, read_predictions  # noqa: E402
from gelato.integrations.transformers.lora import Adapter  # noqa: E402
from gelato.model import SteeredModel  # noqa: E402
from tests.gelato.toys import make_byte_level_tokenizer, make_tiny_model  # noqa: E402

SETS = [
    ConceptSet(["cat", "mat"], ["The cat sat on a mat.", "The cat saw a mat."]),
    ConceptSet(["dog", "cat"], ["The dog saw the cat.", "A dog and his cat ran ."]),
    ConceptSet(["dog", "mat"], ["The dog sat on the mat"]),
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_scores_match_a_manual_calculation():
    sets = [
        ConceptSet(["dog", "run"], ["A dog runs in the park.", "Dogs run."]),
        ConceptSet(["cat", "sit", "mat", "nap"], ["The cat sat down."]),
    ]
    actual = compute_scores(sets, ["A dog runs in the yard.", "the cat sat down."], spice=False)
    # Twelve tokens; "yard" and the lowercase "the" do not match.
    assert actual.bleu == pytest.approx(100 * (10 / 12 * 7 / 10 * 5 / 8 * 3 / 6) ** 0.25, abs=1e-4)
    assert actual.rouge == pytest.approx(100 * ((5 / 6 + 1 / 2) / 2 + 1) / 2)
    assert (actual.coverage, actual.success, actual.word_count, actual.spice) == (75, 50, 5, None)
    references = [entry.references[0] for entry in sets]
    single_reference_sets = [entry._replace(references=entry.references[:1]) for entry in sets]
    assert compute_scores(single_reference_sets, references, spice=False).cider == pytest.approx(
        100
    )


@pytest.mark.parametrize(
    ("concepts", "text", "expected"),
    [
        (["throw", "child"], "Children threw it.", 1),
        (["cat"], "A catwalk.", 0),
        (["surf", "surfer"], "A surfer.", 0.5),
        (["paint", "picture", "paint"], "The picture's frame.", 0.5),
        (["frisbee"], "Two Frisbees.", 1),
    ],
)
def test_coverage(concepts, text, expected):
    assert compute_coverage(concepts, text) == expected


@pytest.mark.parametrize("setting", models.ADAPTER_NAMES)
def test_the_recorded_predictions_all_succeed(setting):
    path = Path(__file__).parents[2] / "eval" / "results" / f"commongen-{setting}.dev.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(rows) == 993
    assert all(compute_coverage(row["concepts"], row["output"]) == 1 for row in rows)


def test_captions_become_sentences():
    assert normalize_sentence("a man  is at his friend 's door , waiting") == (
        "A man is at his friend's door, waiting."
    )
    for sentence, expected in {
        "A man is sitting and reading.": "A man sits and reads.",
        "Two boys are running by a building.": "Two boys run by a building.",
        "A door and ceiling.": "A door and ceiling.",
        "There is nothing.": "There is nothing.",
    }.items():
        assert convert_to_simple_present(sentence) == expected


def test_the_curriculum_has_only_sentences_that_contain_their_keywords():
    captions = ["cat on mat", "Someone pets the cat on a mat.", "A man holding a cat on a mat."]
    sets = [*SETS, ConceptSet(["mat", "cat"], captions), ConceptSet(["sit"], [])]
    epochs = build_curriculum(sets, 1, 5, seed=0)
    assert epochs == build_curriculum(sets, 1, 5, seed=0)
    assert [len(examples) for examples in epochs] == [5] * 6
    examples = [example for epoch in epochs for example in epoch]
    assert all(compute_coverage(*example) == 1 for example in examples)
    assert any("sit" in example.keywords for example in examples)


@pytest.fixture
def examples():
    tokenizer = make_byte_level_tokenizer()
    texts = [text for entry in SETS for text in entry.references]
    return [training.Example([5, 7][: 1 + i % 2], tokenizer.encode(t)) for i, t in enumerate(texts)]


@pytest.fixture
def create_trainer(monkeypatch):
    monkeypatch.setattr(training, "fast_dtype", lambda _: torch.float32)
    return lambda: training.LoraTrainer(
        make_tiny_model(make_byte_level_tokenizer()), rank=2, seed=0
    )


def test_the_merged_adapter_has_the_loss_that_was_trained(create_trainer, examples, tmp_path):
    trainer = create_trainer()
    initial_loss = trainer.compute_loss(examples).item()
    trainer.fit([examples] * 30, 0.02, tmp_path / "checkpoint")
    model = make_tiny_model(make_byte_level_tokenizer())
    Adapter("toy", trainer.get_factors()).merge_into(model)
    expected = 0
    for prompt, target in examples:
        logits = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
        expected -= logits.log_softmax(1)[range(len(target)), target].sum().item()
    assert trainer.compute_loss(examples).item() == pytest.approx(expected, rel=1e-4)
    assert expected < 0.8 * initial_loss


def test_interrupted_training_resumes_to_the_same_adapter(
    create_trainer, examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", -1)
    uninterrupted = create_trainer()
    interrupted = create_trainer()
    resumed = create_trainer()
    uninterrupted.fit([examples] * 6, 0.02, tmp_path / "whole")
    steps = iter([interrupted.compute_loss] * 3)
    interrupted.compute_loss = lambda batch: next(steps)(batch)
    with pytest.raises(StopIteration):
        interrupted.fit([examples] * 6, 0.02, tmp_path / "killed")
    steps = iter([resumed.compute_loss] * 3)
    resumed.compute_loss = lambda batch: next(steps)(batch)
    resumed.fit([examples] * 6, 0.02, tmp_path / "killed")
    torch.testing.assert_close(resumed.get_factors(), uninterrupted.get_factors())


def test_predictions_are_matched_by_their_concepts(tmp_path):
    rows = [{"concepts": s.concepts[::-1], "output": s.references[0]} for s in SETS]
    path = tmp_path / "predictions.jsonl"
    assert read_predictions(write_rows(path, rows[::-1]), SETS) == [s.references[0] for s in SETS]
    for invalid_rows, message in [
        (rows[:2], "no output for"),
        ([*rows, rows[0]], "more than one"),
        ([{"concepts": ["cow"], "output": ""}], "line 1: no set"),
        ([rows[0], {"concepts": ["dog", "cat"]}], 'line 2: expected a string under "output"'),
        (["text"], "line 1: expected a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_predictions(write_rows(path, invalid_rows), SETS)


def test_predictions_as_plain_lines(tmp_path):
    path = tmp_path / "predictions.txt"
    path.write_bytes("\ufeffA\u00a0cat.\r\n A  dog. \r\nA mat.\r\n\r\n".encode())
    assert read_predictions(path, SETS) == ["A cat.", "A dog.", "A mat."]
    with pytest.raises(ValueError, match="3 sentences for 2 sets"):
        read_predictions(path, SETS[:2])


def test_the_hubs_rows_are_grouped_into_sets_and_dev_is_excluded_from_training(monkeypatch):
    rows = [
        {"concept_set_idx": index, "concepts": entry.concepts, "target": reference}
        for index, entry in enumerate(SETS)
        for reference in entry.references
    ]
    splits = {"train": rows, "validation": rows[:4]}
    hub = SimpleNamespace(load_dataset=lambda name, split: splits[split])
    monkeypatch.setitem(sys.modules, "datasets", hub)
    assert (load_sets("dev", None), load_sets("train", None)) == (SETS[:2], SETS[2:])


def test_every_stage_on_another_model(tmp_path, monkeypatch, capsys):
    model_directory = tmp_path / "model"
    tokenizer = make_byte_level_tokenizer()
    tokenizer.save_pretrained(model_directory)
    make_tiny_model(tokenizer).save_pretrained(model_directory)
    for split in "train", "dev":
        write_rows(tmp_path / f"{split}.jsonl", (entry._asdict() for entry in SETS))
    write_rows(tmp_path / "test.jsonl", [{"concepts": ["mat", "saw"]}])
    monkeypatch.setitem(models.DISTILLATION_OPTIONS, "batch_size", 16)
    monkeypatch.setattr("eval.commongen.comparisons.CURVE_STATE_COUNTS", (2,))
    output_directory = tmp_path / "out"

    def run_command(*arguments):
        options = (
            f"--data {tmp_path} --output {output_directory} --tokens 1000 --states 4 --beams 8"
        )
        main(
            [
                *map(str, arguments),
                *options.split(),
                "--model",
                str(model_directory),
                "--device",
                "cpu",
            ]
        )
        return capsys.readouterr().out

    table = run_command()
    assert len(re.findall(r"supervised, all 3 \|.*\| 100.0% \| 100.0% \|", table)) == 2
    predictions = output_directory / "commongen-supervised.dev.jsonl"
    assert (
        table.splitlines()[-1].split("|")[2:]
        == (run_command("--predictions", predictions).splitlines()[-1].split("|")[2:])
    )
    assert "| not run | not run | not run | not run | 100.0%" in run_command("--split", "test")
    assert json.loads((output_directory / "commongen-unsupervised.test.jsonl").read_text())[
        "output"
    ]
    assert re.search(r"\| supervised, no constraint \|.*\| 0.0% \|", run_command("baselines"))
    assert "unsupervised, 2 HMM states" in run_command("curves")
    assert (output_directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Seconds a set" in run_command("time", "--every", "3")
    with pytest.raises(ValueError, match="other settings"):
        run_command("--rate", "0.1")

    monkeypatch.setattr(SteeredModel, "generate", lambda *_: pytest.fail("decoded again"))
    assert run_command() == table
