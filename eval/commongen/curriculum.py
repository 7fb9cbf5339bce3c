"""Which training sentences the model learns from, in what style, and with which keywords.

Most of CommonGen's training sentences are captions of photos and films: "politician addressing a
crowd", "Someone turns away". The task asks for plain sentences about what people do.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import lemminflect
import numpy as np

from eval.commongen.sets import ConceptSet
from gelato.constraints.inflection import list_inflections

_PERSON = r"man|men|woman|women|boys?|girls?|person|people|child|children|kids?|baby|lady|guy"
_ABOUT_PEOPLE = re.compile(rf"\b({_PERSON}|he|she|they|his|her|their|i|we|my)\b", re.IGNORECASE)
_FILM_CAPTION = re.compile(r"\bsomeone\b|^(Now|Later|Meanwhile)\b", re.IGNORECASE)
_VERBLESS = re.compile(rf"(?!.*\b(is|are|was|were)\b)(\w+ ){{1,3}}({_PERSON}) (?!wearing)\w+ing\b")
_PROGRESSIVE = re.compile(r"\b(is|are|and|then) (\w+ing)\b")
_SIMPLE_PRESENT_PROBABILITY = 0.75
_DEFINITE_ARTICLE_PROBABILITY = 0.45
_KEYWORD_COUNTS = (3, 4, 5)
_KEYWORD_COUNT_PROBABILITIES = (0.35, 0.3, 0.35)


class KeywordSentence(NamedTuple):
    keywords: list[str]
    sentence: str


def build_curriculum(
    sets: list[ConceptSet], broad_epochs: int, narrow_epochs: int, seed: int
) -> list[list[KeywordSentence]]:
    """Return the examples of each epoch.

    The broad epochs have all complete sentences, and the narrow ones those least like captions.
    Each epoch draws the style and the keywords anew.
    """
    sets_by_sentence: dict[str, list[list[str]]] = defaultdict(list)
    for concepts, references in sets:
        for sentence in references:
            if not (_FILM_CAPTION.search(sentence) or _VERBLESS.match(sentence)):
                sets_by_sentence[sentence].append(concepts)
    capitalized = [s for s in sets_by_sentence if s[:1].isupper()]
    captions = [
        s for s in sets_by_sentence if re.match("(an?|the) ", s) and _ABOUT_PEOPLE.search(s)
    ]
    filtered = [s for s in capitalized if s.startswith("The ") or _ABOUT_PEOPLE.search(s)]
    # The shortest comes last, so that "plays" stands for "play" and not for "playing".
    all_concepts = sorted({c for concepts, _ in sets for c in concepts}, key=lambda c: (-len(c), c))
    concept_by_form = {
        form: c
        for c in all_concepts
        for form in list_inflections(c)
        if not re.fullmatch(_PERSON, c)
    }
    generator = np.random.default_rng(seed)

    def draw_example(sentence: str) -> KeywordSentence:
        concepts = sets_by_sentence[sentence][generator.integers(len(sets_by_sentence[sentence]))]
        keywords = _extend_keywords(concepts, sentence, concept_by_form, generator)
        return KeywordSentence(keywords, _randomize_style(normalize_sentence(sentence), generator))

    epochs = [capitalized + captions] * broad_epochs + [filtered] * narrow_epochs
    return [list(map(draw_example, sentences)) for sentences in epochs]


def normalize_sentence(sentence: str) -> str:
    """Remove spaces before punctuation, capitalize, and add any missing final period."""
    sentence = re.sub(r" ([.,!?;]|'s\b|n't\b)", r"\1", " ".join(sentence.split()))
    return sentence[0].upper() + sentence[1:] + "." * (sentence[-1] not in ".!?")


def convert_to_simple_present(sentence: str) -> str:
    """Turn "is sitting and reading" into "sits and reads"."""
    tag = None

    def convert_match(match: re.Match[str]) -> str:
        nonlocal tag
        previous_word, participle = match.groups()
        lemmas = lemminflect.getAllLemmas(participle).get("VERB", ())
        if not lemmas or lemmas[0] in ("be", "go", participle) or sentence.startswith("There"):
            return match[0]
        tag = {"is": "VBZ", "are": "VBP"}.get(previous_word, tag)
        if tag is None:
            return match[0]
        verb: str = lemminflect.getInflection(lemmas[0], tag)[0]
        return verb if previous_word in ("is", "are") else f"{previous_word} {verb}"

    return _PROGRESSIVE.sub(convert_match, sentence)


def _randomize_style(sentence: str, generator: np.random.Generator) -> str:
    if generator.random() < _SIMPLE_PRESENT_PROBABILITY:
        sentence = convert_to_simple_present(sentence)
    if generator.random() < _DEFINITE_ARTICLE_PROBABILITY:
        sentence = re.sub(r"^An? (?!couple|few|lot|bunch)", "The ", sentence)
    return sentence


def _extend_keywords(
    concepts: list[str],
    sentence: str,
    concept_by_form: dict[str, str],
    generator: np.random.Generator,
) -> list[str]:
    """Add other concepts that the sentence has, and shuffle: few training sets have five."""
    used_forms = {form for concept in concepts for form in list_inflections(concept)}
    words = set(re.findall(r"[a-z]+", sentence.lower())) - used_forms
    candidates = sorted({concept_by_form[word] for word in words if word in concept_by_form})
    extra_count = max(
        0, generator.choice(_KEYWORD_COUNTS, p=_KEYWORD_COUNT_PROBABILITIES) - len(concepts)
    )
    keywords = [*concepts, *generator.permutation(candidates)[:extra_count].tolist()]
    return [keywords[index] for index in generator.permutation(len(keywords))]
