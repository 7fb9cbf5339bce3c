"""Latent variable distillation: a teacher's features decide which unit of each product is on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pc_core.arrays import as_tensor
from pc_core.circuits.em import EM
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import Batch, Columns
from pc_core.circuits.folding import links_of
from pc_core.circuits.layers import InnerLayer, ProductLayer
from pc_core.clustering import cluster
from pc_core.random import make_generator

type Teacher = Callable[[list[int]], Any] | Tensor | np.ndarray

# With every latent variable labelled, one step of EM is exact. Those left open need more.
_STEPS_IF_OPEN = 5


def distill(
    engine: Engine,
    columns: Columns,
    data: Batch,
    teacher: Teacher,
    smoothing: float,
    seed: int,
    progress: bool,
) -> None:
    labels = _labels(engine, _features_of(teacher, data), len(data), seed, progress)
    if not any((units >= 0).any() for units in labels.values()):
        raise ValueError(
            "there is nothing to distil into: no product of several units has features"
        )
    em = EM(engine, columns, data, 1.0, smoothing)
    complete = all((units >= 0).all() for units in labels.values())
    for _ in range(1 if complete else _STEPS_IF_OPEN):
        em.step(Batch(data.values, labels=labels))


def _features_of(teacher: Teacher, data: Batch) -> Callable[[list[int]], Any]:
    if callable(teacher):
        return teacher
    features = as_tensor(teacher, "features")
    if features.ndim == 2:
        return lambda _: features
    if features.ndim != 3 or features.shape[:2] != data.values.shape:
        wanted = f"[{len(data)}, F] or [{len(data)}, {data.values.shape[1]}, F]"
        raise ValueError(f"features must have shape {wanted}, not {list(features.shape)}")
    dtype = torch.promote_types(features.dtype, torch.float32)
    return lambda variables: features[:, variables].mean(1, dtype=dtype)


def _labels(
    engine: Engine, teacher: Callable[[list[int]], Any], rows: int, seed: int, progress: bool
) -> dict[int, Tensor]:
    generator = make_generator(seed, engine.device)
    latent = [x for x in engine.layers if isinstance(x, ProductLayer) and x.width > 1]
    scopes = _scopes(engine)
    labels = {}
    # A teacher that returns the same features again has them clustered once.
    last: tuple[Any, int, Tensor] | None = None
    total = sum(layer.folds for layer in latent)
    with tqdm(total=total, desc="clustering", disable=None if progress else True) as bar:
        for layer in latent:
            units = torch.full((layer.folds, rows), -1, dtype=torch.int32, device=engine.device)
            for fold in range(layer.folds):
                given = teacher(_described(layer, fold, engine, scopes))
                if given is not None:
                    if last is None or last[0] is not given or last[1] != layer.width:
                        features = _checked(given, rows).to(engine.device)
                        found = cluster(features, layer.width, generator, spherical=False)
                        last = given, layer.width, found
                    units[fold] = last[2]
                bar.update()
            labels[layer.first] = units.T
    return labels


def _described(
    layer: ProductLayer, fold: int, engine: Engine, scopes: list[np.ndarray]
) -> list[int]:
    """Return the variables that a product emits itself, as in an HMM, or else all under it."""
    own = [
        scopes[engine.layers[part.leaf].first + child]
        for part in layer.inputs
        if part.leaf is not None
        for child in part.nodes[fold]
    ]
    variables: list[int] = np.unique(np.concatenate(own or [scopes[layer.first + fold]])).tolist()
    return variables


def _checked(given: Any, rows: int) -> Tensor:
    features = as_tensor(given, "features").detach()
    if features.ndim == 0 or len(features) != rows or not features.numel():
        raise ValueError(f"features must have shape [{rows}, F], not {list(features.shape)}")
    if not features.isfinite().all():
        raise ValueError("features must be finite")
    return features.reshape(rows, -1)


def _scopes(engine: Engine) -> list[np.ndarray]:
    scopes: list[np.ndarray] = []
    for layer in engine.layers:
        links = links_of(layer, engine.layers)
        if isinstance(layer, InnerLayer):
            scopes += [np.unique(np.concatenate([scopes[i] for i in row])) for row in links]
        else:
            scopes += list(links)
    return scopes
