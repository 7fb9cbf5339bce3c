"""Helpers that generate random patterns, and run the state machines of patterns."""

import random

import numpy as np

from gelato.compiler.regex.machine import compile_pattern

ATOMS = [*"abAé. \n", r"\w", r"\W", r"\d", r"\s", "[^a]", "[a-é]", r"[^\W\d]", "k", "ab", "ba"]
ANCHORS = ["^", "$", r"\b", r"\A", r"\Z", "(?<=a)", r"(?<!\w)"]
UNREACHABLE = 10**6


def generate_pattern(rng, depth=3, atoms=ATOMS, anchors=ANCHORS, flags="isma"):
    if not depth or rng.random() < 0.15:
        return rng.choice(anchors if rng.random() < 0.15 else atoms)
    a, b = (generate_pattern(rng, depth - 1, atoms, anchors, flags) for _ in range(2))
    repeat = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{1,}", "*?"])
    forms = [a + b, a + b, f"(?:{a}|{b})", f"({a}){repeat}", f"(?:{a}){repeat}{b}", f"(?:{a}|)"]
    return rng.choice([*forms, f"(?={a}){b}", f"(?!{a}){b}", f"(?{rng.choice(flags)}:{a}){b}"])


def compile_format(constraint):
    return compile_pattern(constraint.get_pattern(exact=True), constraint.flags)


def is_match(machine, text):
    state = 0
    for symbol in machine.symbols.label_text(text):
        state = machine.table[state, symbol]
    return bool(machine.verdicts[state])


def compute_distances(machine):
    """Return each state's distance to an accepting state."""
    distances = np.where(machine.verdicts, 0, UNREACHABLE)
    while True:
        relaxed = np.minimum(distances, distances[machine.table].min(1) + 1)
        if (relaxed == distances).all():
            return distances
        distances = relaxed


def sample_texts(constraint, count):
    """Yield random walks through the automaton, biased towards acceptance as they grow."""
    machine = compile_format(constraint)
    distances = compute_distances(machine)
    rng = random.Random(0)
    points = [point for point in machine.symbols.starts.tolist() if not 0xD800 <= point < 0xE000]
    characters = [*map(chr, range(128)), *map(chr, points[:300]), "😨"]
    symbols = machine.symbols.label_text("".join(characters))
    for _ in range(count):
        state = 0
        text = ""
        while distances[state] or (
            rng.random() < 0.8 and distances[machine.table[state]].min() < UNREACHABLE
        ):
            targets = machine.table[state, symbols]
            must_advance = distances[state] and rng.random() < len(text) / 300
            is_allowed = distances[targets] < (distances[state] if must_advance else UNREACHABLE)
            state = rng.choice(sorted(set(targets[is_allowed].tolist())))
            text += characters[rng.choice(np.flatnonzero(targets == state).tolist())]
        yield text
