"""oneDNN's float32 matrix product, which torch exposes only as a private operator."""

import torch
from torch import Tensor


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x` [..., in] @ `weight` [out, in] transposed + `bias` [out], without a gradient."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
