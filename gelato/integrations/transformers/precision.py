"""Running a float32 language model in half precision, with little loss of accuracy."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gelato.integrations.transformers.internals import is_unfused_tanh_gelu


class _CentredOutputLayer(nn.Linear):
    """An output layer that multiplies by a mean-centred weight in low precision.

    GPT-2's logits lie near -100, where bfloat16 has a resolution of 0.5. The mean row of the weight
    is therefore subtracted and applied in float32. The derived tensors are non-persistent buffers;
    `weight` and `bias` remain those of `head`, so the state dict and weight tying are unchanged.
    """

    mean_weight: Tensor
    centred_weight: Tensor
    float_bias: Tensor | None

    def __init__(self, head: nn.Linear, dtype: torch.dtype, reuse_logits: bool) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight = head.weight
        self.bias = head.bias
        mean_weight = head.weight.detach().float().mean(0)
        buffers = {
            "mean_weight": mean_weight,
            "centred_weight": (head.weight.detach() - mean_weight).to(dtype),
            "float_bias": None if head.bias is None else head.bias.detach().float(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._logits = mean_weight.new_empty(0) if reuse_logits else None
        self.train(head.training)

    def forward(self, hidden: Tensor) -> Tensor:
        centred = nn.functional.linear(hidden.contiguous(), self.centred_weight)
        if self._logits is None:
            logits = centred.float()
        else:
            logits = self._logits.resize_(centred.shape).copy_(centred)
        logits += (hidden.float() @ self.mean_weight)[..., None]
        return logits if self.float_bias is None else logits.add_(self.float_bias)


def lower_precision(model: PreTrainedModel, dtype: torch.dtype, reuse_logits: bool = False) -> None:
    """Convert the parameters of `model` to `dtype` in place. The logits remain float32.

    Args:
        reuse_logits: overwrite the previous call's logits, since the page faults of a new tensor
            take as long as the product.
    """
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        model.set_output_embeddings(_CentredOutputLayer(head, dtype, reuse_logits))
    # Buffers keep their dtype: rotary frequencies need float32.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    fuse_activations(model)


def fuse_activations(model: PreTrainedModel) -> None:
    """Replace each GELU of eight elementary operations by torch's fused one, in place."""
    for name, module in list(model.named_modules()):
        if is_unfused_tanh_gelu(module):
            model.set_submodule(name, nn.GELU(approximate="tanh").train(module.training))
