"""GeLaTo's scoring protocol, and the coverage of the concepts."""

import re
import shutil
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import lemminflect
import spacy
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.spice import get_stanford_models as stanford
from pycocoevalcap.spice.spice import Spice
from rouge_score.rouge_scorer import RougeScorer

from eval.commongen.sets import ConceptSet


class Scores(NamedTuple):
    """Percentages, except CIDEr (times ten) and the mean `word_count`. None if not computed."""

    bleu: float | None
    rouge: float | None
    cider: float | None
    spice: float | None
    coverage: float
    success: float
    word_count: float


def compute_scores(sets: list[ConceptSet], outputs: list[str], spice: bool = True) -> Scores:
    """Without references, as on the test split, only the coverage and the length are scored."""
    coverages = [compute_coverage(s.concepts, text) for s, text in zip(sets, outputs, strict=True)]
    word_count = mean(len(text.split()) for text in outputs)
    reference_free = (
        100 * mean(coverages),
        100 * mean(fraction == 1 for fraction in coverages),
        word_count,
    )
    if not all(entry.references for entry in sets):
        return Scores(None, None, None, None, *reference_free)
    candidates = {index: [_tokenize(text)] for index, text in enumerate(outputs)}
    references = {index: list(map(_tokenize, s.references)) for index, s in enumerate(sets)}
    rouge = RougeScorer(["rougeL"], use_stemmer=True)
    overlaps = (
        mean(rouge.score(reference, text)["rougeL"].fmeasure for reference in entry.references)
        for entry, text in zip(sets, outputs, strict=True)
    )
    return Scores(
        100 * Bleu(4).compute_score(references, candidates, verbose=0)[0][3],
        100 * mean(overlaps),
        10 * float(Cider().compute_score(references, candidates)[0]),
        100 * float(Spice().compute_score(references, candidates)[0])
        if spice and _has_spice()
        else None,
        *reference_free,
    )


def compute_coverage(concepts: list[str], text: str) -> float:
    """Return the fraction of the concepts that have a lemma in common with a word of the text.

    It lemmatises the text, where a constraint inflects the concepts.
    """
    words = re.findall(r"[^\W_]+", text.lower())

    def is_covered(concept: str) -> bool:
        if lemminflect.getAllLemmas(concept):
            return any(_get_lemmas(word) & _get_lemmas(concept) for word in words)
        # The dictionary lacks some concepts, such as "frisbee"; those take the regular endings.
        return any(re.fullmatch(rf"{re.escape(concept)}(e?s|e?d|ing)?", word) for word in words)

    return mean(map(is_covered, {concept.lower() for concept in concepts}))


@cache
def _get_lemmas(word: str) -> frozenset[str]:
    groups = lemminflect.getAllLemmas(word).values()
    return frozenset([word, *(lemma for group in groups for lemma in group)])


@cache
def _load_tokenizer() -> Any:
    return spacy.blank("en").tokenizer


def _tokenize(text: str) -> str:
    return " ".join(token.text for token in _load_tokenizer()(text))


def _has_spice() -> bool:
    """Check for Java and the models, which `Spice()` would otherwise download."""
    models = Path(stanford.SPICEDIR, stanford.SPICELIB, f"{stanford.JAR}-models.jar")
    return models.exists() and shutil.which("java") is not None
