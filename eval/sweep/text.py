"""Text, with GPT-2's tokenizer and guide but a tiny model, so that steering's own cost shows."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import gelato
from eval.speed.interfaces import (
    Request,
    generate_directly,
    generate_plain,
    generate_with_processor,
)
from eval.speed.workload import MODEL, list_words, require_keywords
from eval.sweep.cases import Case, Task, TaskFactory, create_command
from gelato import Constraint, Contains, InOrder, Json, Regex, Sentences, Template, Words

_TOKEN_COUNTS = 4, 32, 320
_BEAM_COUNTS = 2, 16, 160
_PROMPT_WORD_COUNTS = 20, 200, 2000
_SET_BUDGET = 12


class TextFixture:
    """The tiny model, and the inputs and tasks for it. Every task compiles its constraint anew."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_positions=4096, n_embd=16, n_layer=1, n_head=2))
        tokenizer.save_pretrained(directory / "language")
        model.save_pretrained(directory / "language")
        self.lm = gelato.load(directory / "language", device="cpu")
        self._words = list_words(self.lm.vocabulary)
        self.default_constraint = require_keywords(self.sample_words(4))

    def sample_words(self, count: int, seed: int = 0) -> list[str]:
        return random.Random(seed).sample(self._words, count)

    def sample_text(self, word_count: int) -> str:
        return " ".join(self.sample_words(word_count, seed=1))

    def create_task(self, function: Callable[..., object], *arguments: Any, **options: Any) -> Task:
        def run_task() -> object:
            self.lm.compiler.clear_cache()
            return function(*arguments, **options)

        return run_task

    def create_input_file_task(self, set_count: int) -> Task:
        path = self._directory / "sets.txt"
        lines = (" ".join(self.sample_words(3, seed)) + "\n" for seed in range(set_count))
        path.write_text("".join(lines))
        options = f"--beams 1 --max-new-tokens {_SET_BUDGET}".split()
        return self.create_command_task("--input", path, *options)

    def create_command_task(self, *arguments: str | Path) -> Task:
        model = self._directory / "language"
        return create_command("gelato", "generate", "--model", model, *arguments)


def create_decoding_cases(directory: Path) -> list[Case]:
    fixture = TextFixture(directory)
    interfaces: dict[str, Callable[..., object]] = {
        "plain `model.generate`": generate_plain,
        "logits processor": generate_with_processor,
        "`lm.generate`": generate_directly,
    }
    create_request = partial(Request, fixture.default_constraint)
    axes: list[tuple[str, tuple[int, int, int], Callable[[int], Request]]] = [
        ("tokens", _TOKEN_COUNTS, lambda n: create_request(budget=n)),
        ("beams", _BEAM_COUNTS, lambda n: create_request(beam_count=n)),
        (
            "prompt words",
            _PROMPT_WORD_COUNTS,
            lambda n: create_request(prompt=fixture.sample_text(n)),
        ),
    ]

    def create_task(
        generate: Callable[..., object], vary_request: Callable[[int], Request], size: int
    ) -> Task:
        return partial(generate, fixture.lm, vary_request(size))

    return [
        Case(f"{axis}, {name}", sizes, partial(create_task, generate, vary_request))
        for axis, sizes, vary_request in axes
        for name, generate in interfaces.items()
    ]


def create_feature_cases(directory: Path) -> list[Case]:
    fixture = TextFixture(directory)
    lm = fixture.lm
    keywords = fixture.default_constraint
    create_task = fixture.create_task

    def create_infill_task(word_count: int) -> Task:
        text = fixture.sample_text(word_count)
        return create_task(lm.infill, text, " " + text, num_beams=4)

    return [
        Case(
            "samples",
            _BEAM_COUNTS,
            lambda n: create_task(lm.generate, keywords, n=n, do_sample=True, seed=0),
        ),
        Case(
            "particles",
            _BEAM_COUNTS,
            lambda n: create_task(lm.posterior, keywords, particles=n, seed=0),
        ),
        Case(
            "tokens, streamed",
            _TOKEN_COUNTS,
            lambda n: create_task(lambda: list(lm.stream(keywords, "So", n))),
        ),
        Case(
            "tokens, explained",
            _TOKEN_COUNTS,
            lambda n: create_task(
                lm.generate, keywords, max_new_tokens=n, num_beams=1, explain=True
            ),
        ),
        Case("words on each side of a gap", _PROMPT_WORD_COUNTS, create_infill_task),
        *_create_constraint_cases(fixture),
    ]


def _create_constraint_cases(fixture: TextFixture) -> list[Case]:
    """Each task also constructs its constraint, and decodes greedily."""
    lm = fixture.lm
    sample_words = fixture.sample_words

    def create_schema(field_count: int) -> Constraint:
        names = sample_words(field_count)
        properties = {name: {"type": "string"} for name in names}
        return Json({"type": "object", "properties": properties, "required": names})

    def create_greedy_factory(
        create_constraint: Callable[[int], Constraint], get_budget: Callable[[int], int]
    ) -> TaskFactory:
        def generate_text(size: int) -> object:
            return lm.generate(
                create_constraint(size), max_new_tokens=get_budget(size), num_beams=1
            )

        return partial(fixture.create_task, generate_text)

    return [
        Case(
            "keywords, in 8 tokens each",
            (1, 4, 40),
            create_greedy_factory(
                lambda n: require_keywords(sample_words(n), inflect=False), lambda n: 8 * n
            ),
        ),
        Case(
            "keywords in order, in 8 tokens each",
            (1, 4, 40),
            create_greedy_factory(lambda n: InOrder(*sample_words(n)), lambda n: 8 * n),
        ),
        Case(
            "alternatives",
            (10, 100, 1000),
            create_greedy_factory(lambda n: Contains(*sample_words(n)), lambda _: 32),
        ),
        Case(
            "banned words",
            (10, 200, 2000),
            create_greedy_factory(lambda n: ~Contains(*sample_words(n)), lambda _: 32),
        ),
        Case(
            "`Words`, in twice as many tokens",
            (2, 16, 160),
            create_greedy_factory(lambda n: Contains("dog") & Words(n), lambda n: 2 * n),
        ),
        Case(
            "`Sentences`, in 32 tokens each",
            (1, 2, 20),
            create_greedy_factory(
                lambda n: fixture.default_constraint & Sentences(n), lambda n: 32 * n
            ),
        ),
        Case(
            "`Regex` repeats, in 8 tokens each",
            (1, 4, 40),
            create_greedy_factory(lambda n: Regex(rf"( [a-z]+-\d\d){{{n}}}"), lambda n: 8 * n),
        ),
        Case(
            "`Template` blanks, in 8 tokens each",
            (1, 4, 40),
            create_greedy_factory(
                lambda n: Template(" ___ ".join(sample_words(n + 1))), lambda n: 8 * n
            ),
        ),
        Case(
            "`Json` fields, in 8 tokens each",
            (1, 4, 40),
            create_greedy_factory(create_schema, lambda n: 8 * n),
        ),
    ]


def create_command_cases(directory: Path) -> list[Case]:
    fixture = TextFixture(directory)
    create_task = partial(
        fixture.create_command_task, *fixture.sample_words(4), "--inflect", "--sentences", "any"
    )
    return [
        Case(
            "`--max-new-tokens`", _TOKEN_COUNTS, lambda n: create_task("--max-new-tokens", str(n))
        ),
        Case("`--beams`", _BEAM_COUNTS, lambda n: create_task("--beams", str(n))),
        Case(
            "`--prompt` words",
            _PROMPT_WORD_COUNTS,
            lambda n: create_task("--prompt", fixture.sample_text(n)),
        ),
    ]


def create_input_file_cases(directory: Path, max_set_count: int) -> list[Case]:
    return [
        Case(
            "`--input` sets",
            (1, max_set_count // 10, max_set_count),
            TextFixture(directory).create_input_file_task,
        )
    ]
