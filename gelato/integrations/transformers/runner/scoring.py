"""Log-probabilities of given continuations."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from gelato.integrations.transformers.runner.batches import create_batch
from gelato.integrations.transformers.runner.forward import ModelRunner
from gelato.integrations.transformers.runner.strategies import select_strategy

_MAX_BATCH_TOKENS = 256


@torch.inference_mode()
def score_continuations(
    model: PreTrainedModel, prompt: list[int], texts: list[list[int]]
) -> list[list[float]]:
    """Return the log-probability of each token of each of `texts` after `prompt`.

    Raises:
        UnsupportedModel: if the model's architecture cannot be run exactly.
    """
    runner = ModelRunner(model)
    log_probs: list[list[float]] = [[] for _ in texts]
    pending = sorted((i for i, text in enumerate(texts) if text), key=lambda i: -len(texts[i]))
    while pending:
        row_count = max(1, _MAX_BATCH_TOKENS // (len(prompt) + len(texts[pending[0]])))
        indices = pending[:row_count]
        del pending[:row_count]
        targets = pad_sequence([torch.tensor(texts[i]) for i in indices], batch_first=True)
        targets = targets.to(runner.device)
        logits = _compute_logits(runner, prompt, targets)
        scores = logits.log_softmax(2, dtype=torch.float32).gather(2, targets[..., None])
        for index, row in zip(indices, scores[..., 0].tolist(), strict=True):
            log_probs[index] = row[: len(texts[index])]
    return log_probs


def _compute_logits(runner: ModelRunner, prompt: list[int], targets: Tensor) -> Tensor:
    """Return the logits [rows, length, vocabulary] that predict `targets` [rows, length]."""
    row_count, length = targets.shape
    strategy = select_strategy(runner)
    if strategy.is_causal and not runner.crosses_rope_switch(len(prompt), len(prompt) + length):
        inputs = torch.cat([targets.new_tensor(prompt).expand(row_count, -1), targets[:, :-1]], 1)
        mask = torch.ones_like(inputs)
        output = runner.call_model(use_cache=False, input_ids=inputs, attention_mask=mask)
        logits: Tensor = output.logits[:, -length:]
        return logits
    batch = create_batch(runner, strategy, [prompt] * row_count, length)
    steps = [batch.logits.clone()]
    for tokens in targets.T[:-1]:
        batch.advance(tokens)
        steps.append(batch.logits.clone())
    return torch.stack(steps, 1)
