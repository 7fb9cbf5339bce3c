import pytest
import torch

import gelato
from gelato import Contains, InOrder, Sentences, Words
from pc_core import HMM
from tests.gelato import oracle
from tests.gelato.toys import make_constant_model, make_letter_tokenizer, make_tiny_model
from tests.hmms import random_hmm

CASE = oracle.both(oracle.in_order("cat", "dog"), oracle.negation(oracle.contains("mat")))


def tokenize_prompts(lm, prompts):
    return lm.tokenizer(prompts, return_tensors="pt", padding=True)


def generate_texts(lm, constraint, prompts, processor=None, budget=10, **options):
    inputs = tokenize_prompts(lm, prompts)
    processor = processor or lm.processor(constraint, inputs, max_new_tokens=budget)
    output = lm.model.generate(
        **inputs, max_new_tokens=budget, logits_processor=[processor], **options
    )
    end = lm.tokenizer.eos_token_id
    rows = output[:, inputs.input_ids.shape[1] :].tolist()
    return [lm.tokenizer.decode(row[: [*row, end].index(end)]) for row in rows]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 5, "temperature": 1.5},
        {"num_beams": 4, "num_return_sequences": 3},
        {"num_beams": 4, "do_sample": True},
    ],
)
def test_each_prompt_meets_its_own_constraint(toy, options):
    cases = [CASE, oracle.both(oracle.contains("東京"), oracle.sentences(1, 1))]
    prompts = ["The cat sat on a", "A"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        texts = generate_texts(toy, [case.constraint for case in cases], prompts, **options)
    copies = options.get("num_return_sequences", 1)
    assert len(texts) == 2 * copies
    assert all(cases[i // copies].check(t, prompts[i // copies]) for i, t in enumerate(texts))
    assert "\ufffd" not in "".join(texts)


@pytest.mark.parametrize("weight", [None, 0.3])
def test_greedy_agrees_with_lm_generate(toy, weight):
    processor = toy.processor(CASE.constraint, tokenize_prompts(toy, ["The"]), 10, weight=weight)
    (expected,) = toy.generate(
        CASE.constraint, "The", max_new_tokens=10, num_beams=1, weight=weight
    )
    assert generate_texts(toy, None, ["The"], processor) == [expected.text]


def test_the_guide_adds_no_bias_of_its_own():
    tokenizer = make_letter_tokenizer("ab")
    guide = HMM([1.0], [[1.0]], [[0.1, 0.9, 0.0]])
    lm = gelato.SteeredModel(make_constant_model(tokenizer, [0.9, 0.1, 0]), tokenizer, guide)
    inputs = tokenize_prompts(lm, ["a"])
    scores = lm.processor(Words(0, 99), inputs, 4)(
        inputs.input_ids, lm.model(**inputs).logits[:, -1]
    )
    assert scores.exp()[0].tolist() == pytest.approx([0.9, 0.1, 0], abs=1e-6)


def test_state_follows_the_tokens_and_not_the_row(toy):
    inputs = tokenize_prompts(toy, ["The"])
    a, b = toy.tokenizer.encode(" cat dog")
    scores = torch.randn(2, len(toy.tokenizer), generator=torch.Generator().manual_seed(0))
    used = toy.processor(CASE.constraint, inputs, 10)
    for rows in [[a], [b]], [[b, a], [a, b]], [[a, a, b, b], [b, b, b, a]], [[b], [a]]:
        ids = torch.cat([inputs.input_ids.expand(2, -1), torch.tensor(rows)], 1)
        fresh = toy.processor(CASE.constraint, inputs, 10)
        torch.testing.assert_close(used(ids, scores), fresh(ids, scores))


@pytest.mark.parametrize("pad", ["end", 0])
def test_padded_rows_are_as_if_alone(toy, pad):
    if pad == 0:
        toy.tokenizer.pad_token_id = toy.model.generation_config.pad_token_id = 0
    prompts = ["The cat", "A dog saw the cat on a"]
    constraints = [Words(1) & gelato.EndsWith(" dog"), CASE.constraint]
    alone = [generate_texts(toy, c, [p])[0] for c, p in zip(constraints, prompts, strict=True)]
    assert generate_texts(toy, constraints, prompts) == alone


def test_a_processor_can_be_used_again(toy):
    processor = toy.processor(CASE.constraint, tokenize_prompts(toy, ["The"]), 10)
    first = generate_texts(toy, None, ["The"], processor, num_beams=3)
    assert generate_texts(toy, None, ["The"], processor, num_beams=3) == first
    with pytest.raises(ValueError, match="not the inputs"):
        generate_texts(toy, None, ["A dog"], processor)


def test_a_processor_restarts_when_it_is_rewound_past_its_history(toy):
    processor = toy.processor(Words(36), tokenize_prompts(toy, ["The"]), 40)
    first, second = (generate_texts(toy, None, ["The"], processor, budget=40) for _ in range(2))
    assert first == second
    assert oracle.words(36, 36).check(first[0])


def test_drafts_leave_the_greedy_result_unchanged(toy):
    prompts = ["The cat sat on a mat. The cat sat on a mat. The"]
    greedy = generate_texts(toy, CASE.constraint, prompts)
    assert generate_texts(toy, CASE.constraint, prompts, prompt_lookup_num_tokens=3) == greedy
    assistant = make_tiny_model(toy.tokenizer, seed=1)
    assert generate_texts(toy, CASE.constraint, prompts, assistant_model=assistant) == greedy


def test_logits_wider_than_the_tokenizer():
    tokenizer = make_letter_tokenizer("abcdefg .")
    for guide in random_hmm(0, 2, 10), "none":
        lm = gelato.SteeredModel(make_tiny_model(tokenizer, logits=16), tokenizer, guide)
        inputs = tokenize_prompts(lm, ["a "])
        scores = lm.processor(Contains("b"), inputs, 4)(inputs.input_ids, torch.arange(16.0)[None])
        assert scores.shape == (1, 16)
        assert scores[0].isfinite().tolist() == [True] * 9 + [False] * 7


def test_a_ban_on_the_only_feasible_token_is_an_error(toy):
    with pytest.raises(ValueError, match="another logits processor has banned"):
        generate_texts(
            toy, Contains("cat"), ["The"], budget=1, suppress_tokens=toy.tokenizer.encode(" cat")
        )


def test_dead_beams_raise_nothing(toy):
    assert generate_texts(toy, InOrder("cat", "dog"), ["The"], budget=2, num_beams=8) == [
        " cat dog"
    ]


def test_a_banned_end_token_stays_banned(toy):
    (text,) = generate_texts(toy, Sentences(1), ["The"], min_new_tokens=10)
    assert oracle.sentences(1, 1).check(text)


def test_inputs_that_cannot_work_are_named(toy):
    toy.tokenizer.padding_side = "right"
    with pytest.raises(ValueError, match="padded on the right"):
        toy.processor(Contains("cat"), tokenize_prompts(toy, ["A", "A dog saw"]))
    with pytest.raises(ValueError, match="1 constraints for 2 prompts"):
        toy.processor([Contains("cat")], tokenize_prompts(toy, ["A", "A"]))
