"""Latent variable distillation's first step: a teacher's features become discrete states."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pc_core.devices import fast_dtype, linear

ITERATIONS = 12
_CHUNK_ROWS = 2048
# The distances or features that a GPU takes at once.
_GPU_CHUNK_ENTRIES = 2**27


def cluster(
    features: Tensor,
    count: int,
    generator: torch.Generator,
    advance: Callable[[int], object] = lambda _: None,
    spherical: bool = True,
) -> Tensor:
    """Label each row of `features` [N, D] with one of `count` clusters, by k-means.

    Columns are standardised first, since a few huge ones dominate a transformer's hidden states.
    If `spherical`, only the directions of the rows count.
    """
    if not 1 <= count <= len(features):
        raise ValueError(f"cannot make {count} clusters of {len(features)} rows")
    device = features.device
    size = _CHUNK_ROWS
    if device.type != "cpu":
        size = max(size, _GPU_CHUNK_ENTRIES // max(count, features.shape[1]))
    order = torch.randperm(len(features), generator=generator, device=device)
    sample = features[order[: 8 * _CHUNK_ROWS]]
    sample = sample if sample.dtype == torch.float64 else sample.float()
    deviation, mean = torch.std_mean(sample, 0, correction=0)
    # Distances between near points cancel too much for bfloat16; angles do not.
    points = torch.empty_like(features, dtype=fast_dtype(device) if spherical else torch.float32)
    for source, target in zip(features.split(size), points.split(size), strict=True):
        standard = (source - mean) / deviation.clamp(min=1e-6)
        target.copy_(normalize(standard) if spherical else standard)
    centres = points[order[:count]]
    for _ in range(ITERATIONS):
        sums = torch.zeros(centres.shape, device=device)
        bias = None if spherical else centres.square().sum(1) / -2
        nearest = []
        for chunk in points.split(size):
            nearest.append(linear(chunk, centres, bias).max(1).indices)
            sums.index_add_(0, nearest[-1], chunk.float())
        labels = torch.cat(nearest)
        # `bincount` and indexing by a mask would each wait for a GPU.
        sizes = labels.new_zeros(count).index_add_(0, labels, torch.ones_like(labels))
        restarts = torch.randint(len(points), (count,), generator=generator, device=device)
        centres = (normalize(sums) if spherical else sums / sizes[:, None]).to(points.dtype)
        centres = centres.where(sizes[:, None] > 0, points[restarts])
        advance(1)
    return labels
