"""Finds the saved HMM that guides a language model, and checks their vocabularies."""

import shlex
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch

from gelato.errors import UnsupportedModel
from gelato.tokenization.vocabulary import compute_fingerprint
from pc_core import HMM
from pc_core.files import CONFIG, read_json

BUNDLED = Path(__file__).parents[1] / "bundled"

# Maps a vocabulary size to the fingerprint of that many of the model's first tokens.
type _FingerprintFunction = Callable[[int], str]


class ModelInfo(Protocol):
    """The properties of a language model that select its guide; see `LanguageModel`."""

    @property
    def name(self) -> str: ...
    @property
    def tokenizer(self) -> Any: ...
    @property
    def logit_count(self) -> int: ...
    @property
    def end_tokens(self) -> list[int]: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def guide_directory(self) -> Path | None: ...


def find_guide(guide: str | Path | HMM | None, model: ModelInfo) -> HMM | None:
    """Return the guide for `model`, on its device.

    Args:
        guide: a directory, a hub id, an HMM or "none". None selects the guide of the model's
            adapter, or else the bundled one for its vocabulary.

    Returns:
        None for "none", and with a warning if there is no default guide.

    Raises:
        ModelLoadError: if the guide's files are missing or damaged.
        UnsupportedModel: if the guide is for another vocabulary.
    """
    # Hashing a vocabulary is slow, and the hash both selects and validates a bundled guide.
    get_fingerprint = cache(partial(compute_fingerprint, model.tokenizer))
    if guide is None:
        guide = model.guide_directory or _find_bundled_guide(model, get_fingerprint)
    if guide is None:
        warnings.warn(
            f"{model.name} has no guide, so the constraint will hold but the text may be less "
            f"fluent. Create one with `gelato distill {shlex.quote(model.name)} -o DIRECTORY`, "
            "then pass DIRECTORY as the guide.",
            stacklevel=2,
        )
    if guide is None or guide == "none":
        return None
    hmm = guide if isinstance(guide, HMM) else HMM.load(guide, "cpu")
    _check_vocabulary(hmm, model, get_fingerprint)
    return hmm.to(model.device)


def _find_bundled_guide(model: ModelInfo, get_fingerprint: _FingerprintFunction) -> Path | None:
    for path in sorted(BUNDLED.glob(f"*/{CONFIG}")):
        config = read_json(path)
        if config["kind"] != "hmm":
            continue
        vocabulary_size = config["vocab_size"]
        is_match = config["metadata"]["vocabulary"] == get_fingerprint(vocabulary_size)
        if is_match and vocabulary_size <= model.logit_count:
            return path.parent
    return None


def _check_vocabulary(hmm: HMM, model: ModelInfo, get_fingerprint: _FingerprintFunction) -> None:
    """Ctrl-G's guides record no fingerprint, so only their size and end token are checked."""
    fingerprint = hmm.metadata.get("vocabulary")
    end_token = hmm.metadata.get("end_token")
    min_size = min(model.tokenizer.vocab_size, model.logit_count)
    if not min_size <= hmm.vocab_size <= model.logit_count:
        cause = f"it has {hmm.vocab_size:,} tokens, and the model {model.logit_count:,}"
    elif fingerprint is not None and fingerprint != get_fingerprint(hmm.vocab_size):
        cause = f"it was distilled from {hmm.metadata.get('model')}, whose tokens differ"
    elif end_token not in (None, *model.end_tokens):
        cause = f"its end token is {end_token}, and the model's {model.end_tokens}"
    else:
        return
    raise UnsupportedModel(f"the guide is for another vocabulary: {cause}")
