"""Rows of one batch state behave as if each were alone."""

import random

import pytest
import torch

from gelato import CompiledConstraint, Contains, InOrder, Regex, Sentences, Words
from gelato.compiler.compiler import Compiler
from gelato.config.steering import SteeringConfig
from gelato.constraints import All
from gelato.errors import InvalidArgument
from gelato.guidance.batch_state import BatchState, RowSpec
from tests.gelato.support import OTHER_BYTES, PARTIAL_TOKENS, create_uniform_hmm
from tests.gelato.toys import make_steered_model, make_vocabulary
from tests.hmms import random_hmm

LETTERS = "abcdefghijk"
VOCABULARY = make_vocabulary(
    [*(f" {letter}" for letter in LETTERS), "s", ".", *PARTIAL_TOKENS, *OTHER_BYTES]
)
CONSTRAINTS = [
    Contains("a") & Contains("é"),
    InOrder("b", "a") & Sentences(1),
    Words(4, 40) & Sentences(2, 5),
    Regex("( [a-c]){2,9}é"),
    All.of(*map(Contains, LETTERS)),
    ~Contains("a", *(f"zz{number}" for number in range(100))) & Contains("é"),
]
STEERING = [
    SteeringConfig(),
    SteeringConfig(0.3),
    SteeringConfig(urgency=0.7),
    SteeringConfig(prompted=True),
]
COMPILER = Compiler(VOCABULARY)


def draw_spec(rng):
    budget = rng.randint(12, 16)
    automaton = COMPILER.select_automaton(rng.choice(CONSTRAINTS), budget)
    return RowSpec(
        automaton, budget, rng.choices(range(13), k=rng.randint(0, 3)), rng.choice(STEERING)
    )


def score_alone(hmm, spec, tokens, log_probs):
    batch = BatchState(hmm)
    batch.add_rows([spec])
    for token in tokens:
        batch.advance(torch.tensor([token]))
    return batch.score(log_probs[None]).values[0]


@pytest.mark.parametrize("seed", range(6))
def test_rows_can_be_added_forked_rewound_and_removed(seed):
    rng = random.Random(seed)
    hmm = random_hmm(seed, 3, len(VOCABULARY), sparse=seed % 2 == 0)
    generator = torch.Generator().manual_seed(seed)
    batch = BatchState(hmm, history=16)
    rows = [(draw_spec(rng), []) for _ in range(3)]
    batch.add_rows([spec for spec, _ in rows])
    for step in range(12):
        index = rng.randrange(len(rows))
        match step % 4:
            case 0:
                rows.append((draw_spec(rng), []))
                assert batch.add_rows([rows[-1][0]]) == range(len(rows) - 1, len(rows))
            case 1:
                rows.append(rows[index])
                batch.fork_rows([index])
            case 2:
                counts = [rng.randint(0, min(3, len(tokens))) for _, tokens in rows]
                rows = [(s, t[: len(t) - n]) for (s, t), n in zip(rows, counts, strict=True)]
                batch.rewind_rows(counts)
            case 3:
                del rows[index]
                batch.remove_rows([index])
        log_probs = torch.randn(len(rows), len(VOCABULARY), generator=generator, dtype=hmm.dtype)
        actual = batch.score(log_probs).values
        expected = [score_alone(hmm, *row, each) for row, each in zip(rows, log_probs, strict=True)]
        torch.testing.assert_close(actual, torch.stack(expected))
        assert actual.isfinite().any()
        chosen = (torch.rand(actual.shape, generator=generator) * actual.isfinite()).argmax(1)
        rows = [(s, [*t, token]) for (s, t), token in zip(rows, chosen.tolist(), strict=True)]
        batch.advance(chosen)


def test_rejected_tokens_count_as_the_end_where_nothing_else_can_follow():
    hmm = random_hmm(0, 2, len(VOCABULARY))
    spec = RowSpec(COMPILER.select_automaton(Regex(" a"), 4), 4)
    log_probs = torch.zeros(len(VOCABULARY), dtype=hmm.dtype).log_softmax(0)
    expected = [0] * (len(VOCABULARY) - 1) + [1]
    assert score_alone(hmm, spec, [0], log_probs).exp().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("filler_count", [0, 100], ids=["short list", "long list"])
def test_a_token_that_spells_a_banned_word_is_penalized(filler_count):
    hmm = create_uniform_hmm(VOCABULARY)
    constraint = ~Contains("a", *(f"zz{number}" for number in range(filler_count)))
    spec = RowSpec(COMPILER.select_automaton(constraint, 8), 8)
    scores = score_alone(hmm, spec, [], torch.zeros(len(VOCABULARY)))
    assert -20 < scores[0] - scores[1] <= -12


def test_rewinding_past_the_history_is_refused():
    batch = BatchState(random_hmm(0, 2, len(VOCABULARY)), history=1)
    batch.add_rows([draw_spec(random.Random(0))])
    for _ in range(2):
        batch.advance(torch.tensor([0]))
    with pytest.raises(InvalidArgument, match="rewound by 1 tokens, not 2"):
        batch.rewind_rows([2])


def test_the_cache_returns_the_same_automaton_and_is_bounded():
    compiler = Compiler(VOCABULARY, cache_bytes=200_000)
    first = compiler.select_automaton(Contains("a"), 8)
    assert compiler.select_automaton(Contains("a"), 30) is first
    for letter in "bcd":
        compiler.select_automaton(Contains(letter), 8)
    assert compiler.select_automaton(Contains("a"), 8) is not first


def test_a_compiled_constraint_is_accepted_wherever_a_constraint_is(toy, monkeypatch):
    constraint = Contains("cat") & Sentences(1)
    compiled = toy.compile_constraint(constraint)
    assert isinstance(compiled, CompiledConstraint)
    assert (compiled & Words(3), ~compiled) == (constraint & Words(3), ~constraint)
    assert compiled.holds("A cat.")
    assert compiled.to_dict() == constraint.to_dict()
    with pytest.raises(AttributeError):
        compiled.min_tokens = 0
    assert toy.infill("A", "!", compiled) == toy.infill("A", "!", constraint)
    assert toy.posterior(compiled, particles=2, seed=0) == toy.posterior(
        constraint, particles=2, seed=0
    )
    assert make_steered_model().generate(compiled) == toy.generate(constraint)
    inputs = toy.tokenizer("The", return_tensors="pt")

    def run_interfaces(each):
        rows = toy.model.generate(**toy.build_generate_kwargs(each, inputs))
        return toy.generate([each], ["A"], max_new_tokens=9), [*toy.stream(each)], rows.tolist()

    expected = run_interfaces(constraint)
    toy.compiler.clear_cache()
    monkeypatch.setattr(Compiler, "_build_variant", lambda *_: pytest.fail("it was compiled again"))
    assert run_interfaces(compiled) == expected
