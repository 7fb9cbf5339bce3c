"""English inflections."""

from functools import lru_cache


def list_inflections(phrase: str) -> list[str]:
    """Return `phrase`, which is not blank, then the forms that inflect its first or last word."""
    words = phrase.split()
    forms = [" ".join([form, *words[1:]]) for form in _list_word_forms(words[0])]
    forms += [" ".join([*words[:-1], form]) for form in _list_word_forms(words[-1])]
    return list(dict.fromkeys([phrase, *forms]))


@lru_cache(maxsize=4096)
def _list_word_forms(word: str) -> tuple[str, ...]:
    if not (word.isascii() and word.isalpha()):
        return ()
    import lemminflect  # slow to import, and most constraints do not need it

    lower = word.lower()
    lemmas = lemminflect.getAllLemmas(lower)
    if not lemmas:
        tables = [lemminflect.getAllInflectionsOOV(lower, upos) for upos in ("NOUN", "VERB")]
    else:
        # "Cleaner" is another word than "clean", so only pure adjectives take -er and -est.
        tags = [upos for upos in ("NOUN", "VERB", "AUX") if upos in lemmas] or ["ADJ"]
        pairs = [(lemma, upos) for upos in tags for lemma in lemmas.get(upos, ())]
        # A word that is a lemma itself is not lemmatized: "saw" does not become "see".
        pairs = [pair for pair in pairs if pair[0] == lower] or pairs
        tables = [lemminflect.getAllInflections(lemma, upos) for lemma, upos in pairs]
    forms = sorted({form for table in tables for group in table.values() for form in group})
    return tuple(form.capitalize() if word.istitle() else form for form in forms if form != lower)
