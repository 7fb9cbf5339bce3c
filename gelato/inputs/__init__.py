"""Readers for the files that users pass to the command line and to `distill`."""

from gelato.inputs.keyword_lines import KeywordSet
from gelato.inputs.keywords import read_keyword_sets, read_words
from gelato.inputs.prompts import read_prompts
from gelato.inputs.text import normalize_nfc, read_json_lines, read_lines, read_text

__all__ = [
    "KeywordSet",
    "normalize_nfc",
    "read_json_lines",
    "read_keyword_sets",
    "read_lines",
    "read_prompts",
    "read_text",
    "read_words",
]
