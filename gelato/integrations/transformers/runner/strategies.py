"""Chooses the fastest way to run a model that reproduces its plain forward pass."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gelato.errors import UnsupportedModel
from gelato.integrations.transformers.runner.architecture import (
    has_input_dependent_adapter,
    is_standard_decoder,
    unwrap_model,
)
from gelato.integrations.transformers.runner.batches import Strategy, create_batch
from gelato.integrations.transformers.runner.forward import ModelRunner

_UNCACHED = Strategy()
_STANDARD = Strategy(use_cache=True, pass_position_ids=True, pad_prompts=True, is_causal=True)
_CANDIDATES = _STANDARD, _STANDARD._replace(pad_prompts=False), Strategy(use_cache=True), _UNCACHED

_PROBE_PROMPT_LENGTHS = 2, 7, 2
# The rows kept at each step of the probe: permuted, repeated and dropped, as in beam search.
_PROBE_ROWS = [2, 1, 0, 1], [3, 2, 0]
# The largest error of a row's logits, relative to their standard deviation.
_MIN_TOLERANCE = 1e-4
_TOLERANCE_IN_EPSILONS = 8

_PROBED_STRATEGIES: WeakKeyDictionary[nn.Module, Strategy] = WeakKeyDictionary()


def select_strategy(runner: ModelRunner) -> Strategy:
    """Return the strategy for `runner.model`. An unusual architecture is probed, once.

    Raises:
        UnsupportedModel: naming the architecture, if no strategy is exact.
    """
    model = runner.model
    if has_input_dependent_adapter(model):
        return _UNCACHED
    if is_standard_decoder(model):
        return _STANDARD
    if model not in _PROBED_STRATEGIES:
        try:
            _PROBED_STRATEGIES[model] = _probe_model(runner)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # modelling code raises arbitrary exception types
            name = type(unwrap_model(model)).__name__
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise UnsupportedModel(f"the architecture {name} is not supported: {cause}") from error
    return _PROBED_STRATEGIES[model]


@torch.inference_mode()
def _probe_model(runner: ModelRunner) -> Strategy:
    """Run a short beam search with each candidate, and compare it with one call for each text."""
    prompts, steps = _create_probe(runner)
    _check_generation_inputs(runner, prompts[0])
    texts = prompts
    for tokens, rows in steps:
        pairs = zip(tokens.tolist(), rows.tolist(), strict=True)
        texts = [[*texts[row], token] for token, row in pairs]
    expected = torch.cat(
        [create_batch(runner, _UNCACHED, [text], 0).logits.clone() for text in texts]
    )
    for strategy in _CANDIDATES:
        # A model may also reject a strategy by raising.
        with suppress(RuntimeError, ValueError, LookupError, TypeError, AttributeError):
            batch = create_batch(runner, strategy, prompts, len(steps))
            for tokens, rows in steps:
                batch.advance(tokens, rows)
            if _are_logits_close(batch.logits, expected, runner.model.dtype):
                return strategy._replace(is_causal=_probe_causality(runner, max(prompts, key=len)))
    raise UnsupportedModel("the logits of a text differ between a batched and a single call")


def _probe_causality(runner: ModelRunner, text: list[int]) -> bool:
    """Return whether the first position has the same logits alone as within `text`."""
    expected = create_batch(runner, _UNCACHED, [text[:1]], 0).logits.clone()
    tokens = torch.tensor([text], device=runner.device)
    mask = torch.ones_like(tokens)
    output = runner.call_model(use_cache=False, input_ids=tokens, attention_mask=mask)
    return _are_logits_close(output.logits[:, -len(text)], expected, runner.model.dtype)


def _create_probe(runner: ModelRunner) -> tuple[list[list[int]], list[tuple[Tensor, Tensor]]]:
    """Return the prompts, and the arguments of `advance` for each step."""
    vocabulary_size = runner.model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)

    def draw_tokens(count: int) -> Tensor:
        # Special tokens lie at either end of a vocabulary.
        low = vocabulary_size // 8
        return torch.randint(low, vocabulary_size - low, (count,), generator=generator)

    prompts = [draw_tokens(length).tolist() for length in _PROBE_PROMPT_LENGTHS]
    steps = [
        (draw_tokens(len(rows)).to(runner.device), torch.tensor(rows, device=runner.device))
        for rows in _PROBE_ROWS
    ]
    return prompts, steps


def _check_generation_inputs(runner: ModelRunner, prompt: list[int]) -> None:
    """Reject a model, such as XLNet, whose last position does not predict the next token."""
    tokens = torch.tensor([prompt], device=runner.device)
    inputs = unwrap_model(runner.model).prepare_inputs_for_generation(
        tokens, attention_mask=torch.ones_like(tokens), use_cache=False
    )
    if "input_ids" not in inputs or inputs["input_ids"].tolist() != [prompt]:
        raise UnsupportedModel("its `generate` does not pass the text unchanged as `input_ids`")


def _are_logits_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_IN_EPSILONS * torch.finfo(dtype).eps)
    # Some models mask tokens with -inf or the lowest float.
    is_unmasked = (expected > torch.finfo(expected.dtype).min).all(0)
    actual = actual[:, is_unmasked].float()
    expected = expected[:, is_unmasked].float()
    return bool(((actual - expected).std(1) <= tolerance * expected.std(1)).all())
