"""A model of GPT-2's shape with random weights, for a machine without a network."""

import random
import string
from itertools import chain
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from eval.speed.workload import KEYWORD_SETS, NOUNS, ModelSpec, load_bundled_guide
from gelato import Contains
from pc_core import HMM

_END = "<|endoftext|>"
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
_JSON_PIECES = '{"', '":"', '","', '"}'


def create_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Return one of bytes, JSON punctuation, the benchmarks' keywords, and random letters."""
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *_JSON_PIECES])
    for word in chain(*KEYWORD_SETS, NOUNS):
        for form in Contains(word, inflect=True).forms:
            pieces |= {
                space + case: None for case in (form, form.title()) for space in (_SPACE, "")
            }
    generator = random.Random(0)
    while len(pieces) < size - 1:
        letters = "".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 9)))
        pieces[_SPACE * (generator.random() < 2 / 3) + letters] = None
    token_ids = {piece: index for index, piece in enumerate([*pieces, _END])}
    tokenizer = Tokenizer(models.BPE(token_ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, bos_token=_END)


def save_model(directory: Path, **dimensions: int) -> ModelSpec:
    """Save the model, and GPT-2's guide without the fingerprint of its vocabulary.

    Args:
        dimensions: arguments of `GPT2Config`.
    """
    config = GPT2Config(**dimensions)
    guide = load_bundled_guide(torch.device("cpu"))
    create_tokenizer(config.vocab_size).save_pretrained(directory)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        GPT2LMHeadModel(config).save_pretrained(directory)
    HMM(guide.initial, guide.transition, guide.emission).save(directory / "guide")
    return ModelSpec(str(directory), str(directory / "guide"))
