"""The masking engines, each as a logits processor for one row. Only installed ones are loaded."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eval.formats.cases import Case
from gelato import SteeredModel

Bitmask = NDArray[np.int32]
type Engine = Callable[[Case], "MaskProcessor"]


class MaskProcessor:
    """Applies an engine's bit mask with NumPy, so that no engine pays for JIT compilation."""

    def __init__(
        self, fill_bitmask: Callable[[Bitmask], object], accept_token: Callable[[int], object]
    ) -> None:
        self._fill_bitmask = fill_bitmask
        self._accept_token = accept_token
        self._has_started = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_started:
            self._accept_token(int(input_ids[0, -1]))
        self._has_started = True
        bitmask = np.zeros((1, -(-scores.shape[1] // 32)), np.int32)
        self._fill_bitmask(bitmask)
        allowed = np.unpackbits(bitmask.view(np.uint8), count=scores.shape[1], bitorder="little")
        return scores.where(torch.from_numpy(allowed).bool().to(scores.device), -torch.inf)


def _load_outlines(lm: SteeredModel) -> Engine:
    """outlines-core is the engine that outlines uses by default."""
    from outlines_core import Guide, Index, Vocabulary
    from outlines_core.json_schema import build_regex_from_schema

    tokens = {data: [token] for token, data in enumerate(lm.vocabulary.token_bytes) if data}
    vocabulary = Vocabulary(lm.tokenizer.eos_token_id, tokens)

    def compile_case(case: Case) -> MaskProcessor:
        spec = case.spec
        pattern = spec if isinstance(spec, str) else build_regex_from_schema(json.dumps(spec))
        guide = Guide(Index(pattern, vocabulary))
        return MaskProcessor(
            lambda bitmask: guide.write_mask_into(
                bitmask.ctypes.data, bitmask.size, bitmask.itemsize
            ),
            lambda token: guide.advance(token, return_tokens=False),
        )

    return compile_case


def _load_xgrammar(lm: SteeredModel) -> Engine:
    import xgrammar

    info = xgrammar.TokenizerInfo.from_huggingface(lm.tokenizer, vocab_size=len(lm.vocabulary))
    threads = torch.get_num_threads()
    compiler = xgrammar.GrammarCompiler(info, max_threads=threads, cache_enabled=False)

    def compile_case(case: Case) -> MaskProcessor:
        is_pattern = isinstance(case.spec, str)
        build: Any = compiler.compile_regex if is_pattern else compiler.compile_json_schema
        matcher = xgrammar.GrammarMatcher(build(case.spec))
        return MaskProcessor(
            lambda bitmask: matcher.fill_next_token_bitmask(torch.from_numpy(bitmask)),
            matcher.accept_token,
        )

    return compile_case


def _load_llguidance(lm: SteeredModel) -> Engine:
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer
    from llguidance.numpy import fill_next_token_bitmask

    tokenizer = from_tokenizer(lm.tokenizer, len(lm.vocabulary))

    def compile_case(case: Case) -> MaskProcessor:
        if isinstance(case.spec, str):
            grammar = LLMatcher.grammar_from_regex(case.spec)
        else:
            grammar = LLMatcher.grammar_from_json_schema(case.spec)
        matcher = LLMatcher(tokenizer, grammar)
        return MaskProcessor(
            lambda bitmask: fill_next_token_bitmask(matcher, bitmask), matcher.consume_token
        )

    return compile_case


def load_engines(lm: SteeredModel) -> dict[str, Engine]:
    loaders = {
        "outlines_core": _load_outlines,
        "xgrammar": _load_xgrammar,
        "llguidance": _load_llguidance,
    }
    return {
        name.removesuffix("_core"): load(lm) for name, load in loaders.items() if find_spec(name)
    }
