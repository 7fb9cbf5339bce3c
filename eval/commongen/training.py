"""Trains a low-rank adapter for a causal language model, resuming from a checkpoint."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gelato.integrations.transformers.lora import Factors
from gelato.integrations.transformers.precision import fuse_activations
from pc_core.devices import fast_dtype
from pc_core.files import read_tensors, write_tensors

BATCH_SIZE = 32
_BATCHES_PER_WINDOW = 8
_WARM_UP_FRACTION = 0.04
_CHECKPOINT_SECONDS = 120
_IGNORE_INDEX = -100


class Example(NamedTuple):
    """The model reads `prompt` and learns to write `target`."""

    prompt: list[int]
    target: list[int]


class LoraTrainer:
    """Adds an adapter to every linear layer of `model` but the last, and freezes the rest."""

    def __init__(self, model: PreTrainedModel, rank: int, seed: int) -> None:
        self._dtype = fast_dtype(model.device)
        self._device = model.device
        head = model.get_output_embeddings().weight.detach().float()
        # GPT-2's logits lie near -100, too coarse in bfloat16; the softmax ignores their mean.
        self._head = (head - head.mean(0)).to(self._dtype)
        self._model = model.float()
        self._seed = seed
        fuse_activations(model)
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            inject_adapter_in_model(config, model)
        self._layers = {n: m for n, m in model.named_modules() if isinstance(m, LoraLinear)}
        for layer in self._layers.values():
            layer.base_layer.to(self._dtype)
            layer.cast_input_dtype_enabled = False
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}

    def compute_loss(self, batch: list[Example]) -> Tensor:
        """Return the negative log-likelihood of all the targets."""
        inputs = self._pad_rows([(e.prompt + e.target)[:-1] for e in batch], 0)
        labels = [[_IGNORE_INDEX] * (len(e.prompt) - 1) + e.target for e in batch]
        targets = self._pad_rows(labels, _IGNORE_INDEX)
        with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
            hidden = self._model.base_model(input_ids=inputs, use_cache=False)[0]
        is_target = targets != _IGNORE_INDEX
        logits = hidden[is_target].to(self._dtype) @ self._head.T
        return nn.functional.cross_entropy(logits.float(), targets[is_target], reduction="sum")

    def fit(self, epochs: list[list[Example]], learning_rate: float, checkpoint: Path) -> None:
        """Train on `epochs` in order. After a warm-up, the learning rate decays linearly to 0."""
        generator = np.random.default_rng(self._seed)
        batches = [batch for examples in epochs for batch in _create_batches(examples, generator)]
        optimizer = torch.optim.AdamW(
            self._parameters.values(), learning_rate, (0.9, 0.98), fused=True
        )
        start_step = self._load_checkpoint(checkpoint, optimizer) if checkpoint.exists() else 0
        saved_at = time.monotonic()
        for step in tqdm(
            range(start_step, len(batches)), "adapting", len(batches), initial=start_step
        ):
            progress = (step + 0.5) / len(batches)
            optimizer.param_groups[0]["lr"] = learning_rate * min(
                progress / _WARM_UP_FRACTION, 1 - progress
            )
            (self.compute_loss(batches[step]) / BATCH_SIZE).backward()
            nn.utils.clip_grad_norm_(self._parameters.values(), 20.0)
            optimizer.step()
            optimizer.zero_grad()
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                self._save_checkpoint(checkpoint, optimizer, step + 1)
                saved_at = time.monotonic()

    def get_factors(self) -> dict[str, Factors]:
        """Return, for each weight by name, the two matrices whose product is added to it."""
        factors = {}
        for name, layer in self._layers.items():
            up = layer.lora_B["default"].weight.detach() * layer.scaling["default"]
            down = layer.lora_A["default"].weight.detach()
            factors[f"{name}.weight"] = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        return factors

    def _pad_rows(self, rows: list[list[int]], padding: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, True, padding).to(self._device)

    def _save_checkpoint(
        self, path: Path, optimizer: torch.optim.Optimizer, step_count: int
    ) -> None:
        tensors = {"steps": torch.tensor(step_count)}
        for name, parameter in self._parameters.items():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}/{key}": t for key, t in optimizer.state[parameter].items()}
        write_tensors(path, tensors)

    def _load_checkpoint(self, path: Path, optimizer: torch.optim.Optimizer) -> int:
        tensors = {name: t.to(self._device, copy=True) for name, t in read_tensors(path).items()}
        for name, parameter in self._parameters.items():
            parameter.data = tensors[name]
            keys = "step", "exp_avg", "exp_avg_sq"
            optimizer.state[parameter] = {key: tensors[f"{name}/{key}"] for key in keys}
        return int(tensors["steps"])


def _create_batches(examples: list[Example], generator: np.random.Generator) -> list[list[Example]]:
    """Shuffle, then sort each window of examples by length to reduce padding."""
    order = generator.permutation(len(examples))
    window_size = BATCH_SIZE * _BATCHES_PER_WINDOW
    batches = []
    for start in range(0, len(order), window_size):
        window = [examples[index] for index in order[start : start + window_size]]
        window.sort(key=lambda example: len(example.prompt) + len(example.target))
        batches += [
            window[first : first + BATCH_SIZE] for first in range(0, len(window), BATCH_SIZE)
        ]
    return [batches[index] for index in generator.permutation(len(batches))]
