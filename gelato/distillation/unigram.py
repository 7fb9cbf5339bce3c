"""The one-state guide of a language model that has no distilled guide."""

import torch

from gelato.distillation.sampling import sample_model
from gelato.integrations.transformers.language_model import LanguageModel
from pc_core import HMM
from pc_core.random import make_generator

_SAMPLE_COUNT = 16
_SAMPLE_LENGTH = 16
_UNIFORM_WEIGHT = 1e-2


def estimate_unigram_guide(language_model: LanguageModel) -> HMM:
    """Return a one-state HMM of the model's token frequencies in a few samples with a fixed seed.

    Raises:
        UnsupportedModel: if the model's architecture cannot be run exactly.
    """
    samples = sample_model(
        language_model.model,
        [[language_model.start_token or 0]] * _SAMPLE_COUNT,
        min(_SAMPLE_LENGTH, language_model.context_length or _SAMPLE_LENGTH),
        language_model.end_tokens,
        make_generator(0, language_model.device),
    )
    unigram = samples.unigram / samples.unigram.sum()
    unigram = (1 - _UNIFORM_WEIGHT) * unigram + _UNIFORM_WEIGHT / len(unigram)
    return HMM(torch.ones(1), torch.ones(1, 1), unigram[None]).to(language_model.device)
