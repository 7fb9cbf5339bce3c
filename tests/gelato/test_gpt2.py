"""The bundled guide with real models."""

import random
import re

import pytest

import gelato
from gelato import Contains, InOrder, Sentences, Unsatisfiable, Words
from gelato.integrations.transformers.lora import BUNDLED
from tests.gelato import oracle
from tests.gelato.toys import make_tiny_model

PHRASES = ["the", "a", "cat", "dog", "fire", "London", "walk", "category", "quixotic", "42", "3.14"]
PHRASES += [
    "New York",
    "scared for their lives",
    "café",
    "東京",
    "😨",
    "C++",
    "don't",
    "U.S.",
    "$5",
]
INFLECTED = ["drive drives drove driven driving", "throw throws threw thrown throwing"]
SUFFIXES = [".", "!", " the end.", "ing", "?\n", "京"]
PROMPTS = ["", "The capital of England is", "City:\n", 'She said, "', "It was a bob", "今日は"]


def test_a_thousand_random_constraints_hold_under_sampling():
    real = gelato.load("distilbert/distilgpt2", device="cpu")
    assert real.guide.states > 1
    # FakeCudaTensor quicker, and it tries far stranger tokens.
    random_model = gelato.SteeredModel(make_tiny_model(real.tokenizer), real.tokenizer, "none")
    rng = random.Random(0)
    for batch in range(20):
        lm = random_model if batch % 4 else real
        budget, jobs = rng.randint(6, 16), []
        while len(jobs) < 50:
            case, prompt = oracle.draw_case(rng, PHRASES, SUFFIXES, 8), rng.choice(PROMPTS)
            if rng.random() < 0.2:
                forms = rng.choice(INFLECTED).split()
                case = oracle.both(case, oracle.contains(forms[0], forms=forms))
            try:
                lm.compiler.select_automaton(case.constraint, budget, prompt)
            except Unsatisfiable:
                continue
            jobs.append((case, prompt))
        actual = lm.generate(
            [case.constraint for case, _ in jobs],
            [prompt for _, prompt in jobs],
            max_new_tokens=budget,
            do_sample=True,
            seed=batch,
            top_k=rng.choice([0, 50]),
        )
        for (case, prompt), (result,) in zip(jobs, actual, strict=True):
            text = lm.tokenizer.decode(result.token_ids)
            assert text == result.text
            assert "\ufffd" not in text
            assert len(result.token_ids) <= budget
            assert case.check(text, prompt), (case.constraint, prompt, text)


def test_the_bundled_guide_is_small_and_records_its_making(gpt2):
    assert sum(path.stat().st_size for path in (BUNDLED / "gpt2").iterdir()) <= 10e6
    assert gpt2.guide.metadata["training_tokens"] >= 5e6
    assert gpt2.guide.metadata["command"].startswith("gelato distill openai-community/gpt2")


@pytest.mark.parametrize("prompt", ["The capital of England is", "City:\n"])
def test_a_ban_holds_with_and_without_a_leading_space(gpt2, prompt):
    results = gpt2.generate(~Contains("London"), prompt, n=16, max_new_tokens=4)
    assert len({result.text for result in results}) == 16
    assert not any(re.search(r"\blondon\b", result.text, re.I) for result in results)


def test_keywords_land_at_varied_positions(gpt2):
    constraint = Contains("scared for their lives") & Contains("fire")
    texts = [r.text.lower() for r in gpt2.generate(constraint, n=50, do_sample=True, seed=0)]
    for keyword in "scared for their lives", "fire":
        positions = [
            re.search(rf"\b{keyword}\b", t).start() / (len(t) - len(keyword)) for t in texts
        ]
        thirds = [
            sum(int(position * 2.999) == third for position in positions) for third in range(3)
        ]
        assert min(thirds) >= 5, (keyword, thirds)


def test_related_and_repeated_keywords(gpt2):
    surf, surfer, paint, picture = (
        Contains(word, inflect=True) for word in ("surf", "surfer", "paint", "picture")
    )
    (a,), (b,) = gpt2.generate([surf & surfer, paint & picture & paint], max_new_tokens=12)
    assert oracle.contains("surf", "surfs", "surfed", "surfing").check(a.text)
    assert oracle.contains("surfer", "surfers").check(a.text)
    assert oracle.contains("paint", "paints", "painted", "painting").check(b.text)


def test_a_word_limit_is_met_without_padding(gpt2):
    constraint = InOrder("frisbee", "caught", "dog") & ~Contains("cat") & Words(6, 12)
    for result in gpt2.generate(constraint, n=3):
        assert oracle.words(6, 12).check(result.text)
        assert re.search(r"\w[.!?]$", result.text)


def test_a_long_text_does_not_loop(gpt2):
    constraint = Contains("harbour") & Contains("storm") & Sentences(4, 9)
    (result,) = gpt2.generate(constraint, "That winter", max_new_tokens=100, num_beams=4)
    words = result.text.split()
    runs = list(zip(words, words[1:], words[2:], strict=False))
    assert len(set(runs)) == len(runs) > 30
