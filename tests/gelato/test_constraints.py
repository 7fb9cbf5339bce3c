"""The semantics of each constraint on strings, and the errors of its constructor."""

import doctest
import importlib
import pkgutil
import random
from functools import reduce
from operator import and_

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gelato.constraints
from gelato import Contains, EndsWith, InOrder, Json, Sentences, TooLarge, Words
from gelato.errors import UserError
from tests.gelato.oracle import draw_case


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        (Contains("cat"), ["Cat", "a CAT.", "cat's", "_cat_"], ["catwalk", "cat2", "écat", ""]),
        (Contains("C++"), ["in C++.", "C++x"], ["C", "ObjC++", "Ccc"]),
        (Contains(","), ["apples, pears", "1,5"], ["apples"]),
        (Contains("%"), ["20% off"], ["20 off"]),
        (Contains("$5"), ["US$5."], ["$50"]),
        (Contains("it's"), ["It\u2019s", "it\u02bcs"], ["its"]),
        (Contains("it\u2019s"), ["It's"], ["it s"]),
        (Contains("well-known"), ["well\u2011known", "well\u2013known"], ["well\u2014known"]),
        (Contains("\u2013"), ["1\u20132"], ["1-2"]),
        (Contains('"'), ["\u201cHi"], ["'Hi"]),
        (Contains("final..."), ["\ufb01nal\u2026"], ["final."]),
        (Contains("caf\u00e9"), ["CAFE\u0301"], ["cafe"]),
        (Contains("cafe\u0301"), ["caf\u00e9"], ["cafe"]),
        (Contains("cafe"), ["\u2764\ufe0fcafe"], ["cafe\u0301", "caf\u00e9"]),
        (Contains("fi\u0301n"), ["f\u00edn"], ["fin"]),
        (Contains("\ud55c"), ["\u1112\u1161\u11ab"], ["\ud558"]),
        (Contains("東京"), ["明日東京に行く"], ["東 京"]),
        (Contains("iPhone"), ["我买了iPhone手机"], ["iPhones"]),
        (
            Json({"type": "string"}) & ~Contains("cat", "tab", "ice cream"),
            ['"a\\tab"', '"a\\\\ncat"'],
            ['"a\\ncat"', '"\\u0063at"', '"ice\\ncream"'],
        ),
        (Json({"type": "string"}) & Words(2), ['"a\\nb"'], ['"a \\n"']),
        (Contains("new  york"), ["New\nYork"], ["newyork", "new, york"]),
        (Contains("drive", inflect=True), ["drove", "driving", "driven", "drives"], ["driver"]),
        (Contains("surf", inflect=True), ["surfing"], ["surfer"]),
        (Contains("caught", inflect=True), ["catches"], ["catcher"]),
        (Contains("frisbee", inflect=True), ["frisbees"], ["fris"]),
        (Contains("pick up", inflect=True), ["picked up"], ["picked"]),
        (Contains("dog", at_word=2), ['A - "dog"', " my dog ran"], ["dog", "a big dog"]),
        (InOrder("a b", "b"), ["a b b"], ["a b", "b a b"]),
        (InOrder(["a b c", "b"], "c"), ["a b c"], ["c b"]),
        (Words(2, 3), ["a - b", "1 2 3"], ["a ...", "a b c d"]),
        (Sentences(1), ["It is 3.14.", "Oh?! ", "Hm..."], ["No end", "One. Two", "One. Two."]),
        (Sentences(1), ["Mr. Lee left.", "1. Buy milk.", "Ask J. K. Lee."], ["He met Mr.", "1."]),
        (Sentences(1), ["The U.S. economy grew.", "At 5 p.m."], ["In the U.S. It grew."]),
        (Sentences(1), ['He said "Stop."', '"Stop!" he said.'], ['"Stop." He did.']),
        (Sentences(2), ["你好。再见\uff01", "To do:\n1. Eat.\n2. Sleep."], ["你好。再见"]),
        (EndsWith("a.", "!"), ["ha.", "hi!"], ["hA.", "ha. ", "hax"]),
        (~(Contains("a") | Contains("b")) & Words(1), ["c"], ["a", "b", "c c"]),
    ],
)
def test_holds(constraint, valid, invalid):
    assert [text for text in valid + invalid if constraint.holds(text)] == valid


def test_the_prompt_affects_only_the_left_word_boundary():
    assert not Contains("cat").holds("cat", prompt="bob")
    assert Contains("cat").holds("cat", prompt="bob ")
    assert not Contains("cat").holds("t", prompt="cat ca")


FRAGMENTS = st.sampled_from(["cat", "Cat", "c", "at", " ", "\n", ".", "!", "-", "é", "É", "1", "+"])


@settings(max_examples=500)
@given(
    st.integers(), st.lists(FRAGMENTS, max_size=10).map("".join), st.sampled_from(["", "x", "."])
)
def test_holds_agrees_with_the_oracle(seed, text, prompt):
    case = draw_case(random.Random(seed), ["cat", "c at", "é", "c+", "+"], [".", "at"], 3)
    assert case.constraint.holds(text, prompt) == case.check(text, prompt)


@pytest.mark.parametrize(
    ("create_constraint", "message"),
    [
        (Contains, "at least one"),
        (InOrder, "at least one"),
        (lambda: Contains(""), "empty"),
        (lambda: Contains(" "), "blank"),
        (lambda: Contains(["a", "b"]), "one by one"),
        (lambda: InOrder(["a", "b"]), "one by one"),
        (lambda: Contains("caf\ufffd"), "encoding"),
        (lambda: Contains("a", at_word=0), "at_word"),
        (lambda: Contains("+", at_word=1), "letter or a digit"),
        (lambda: EndsWith(""), "empty"),
        (lambda: Words(5, 2), "from 5"),
        (lambda: Sentences(1.5), "whole number"),
    ],
)
def test_errors_name_the_invalid_argument(create_constraint, message):
    with pytest.raises(UserError, match=message):
        create_constraint()


def test_an_overlong_word_is_refused():
    with pytest.raises(TooLarge, match="1,000 characters"):
        Contains("a" * 1001)


def test_python_keywords_do_not_drop_a_constraint():
    with pytest.raises(TypeError, match="combine constraints with &"):
        _ = Contains("a") and Contains("b")


def test_long_chains_do_not_nest():
    assert reduce(and_, (~Contains(f"w{i}") for i in range(1500))).holds("w1500")


def test_docstring_examples():
    modules = pkgutil.iter_modules(gelato.constraints.__path__, "gelato.constraints.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= 9
