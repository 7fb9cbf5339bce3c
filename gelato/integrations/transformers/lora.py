"""A LoRA adapter, saved with the prompt format, guide and defaults of the fine-tuned model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from gelato.errors import ModelLoadError
from gelato.guidance.loading import BUNDLED
from pc_core.files import CONFIG, load_config, load_model, save_model

_MODEL_KIND = "adapter"
_CONFIG_FIELDS = "base", "reads_keywords", "guide", "reranker", "defaults", "metadata"

type Factors = tuple[Tensor, Tensor]


def resolve_model_source(name: str | Path) -> str | Path:
    """Return the directory of the bundled model `name`; else `name`. A local model has priority."""
    is_bundled = not (Path(name) / CONFIG).is_file() and (BUNDLED / name / CONFIG).is_file()
    return BUNDLED / name if is_bundled else name


@dataclass(frozen=True)
class Adapter:
    """The low-rank updates that turn the model `base` into a fine-tuned one.

    Attributes:
        base: the hub id or the directory of the base model.
        factors: for each weight [m, n] by name, the matrices [m, rank] and [rank, n] whose product
            is added to it.
        reads_keywords: whether the model was fine-tuned on prompts that list the keywords.
        guide: the guide's directory, relative to the adapter's.
        reranker: the directory of the reranking model, relative to the adapter's.
        defaults: default arguments of `generate` for the fine-tuned model.
        directory: the directory that it was loaded from.
    """

    base: str
    factors: dict[str, Factors]
    reads_keywords: bool = False
    guide: str = "guide"
    reranker: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    directory: Path = Path()

    @classmethod
    def find(cls, name: str | Path) -> "Adapter | None":
        """Load the adapter, if `name` is the directory, the bundled name or the hub id of one.

        Returns:
            None if `name` is another kind of model, or has no readable config.

        Raises:
            ModelLoadError: if the adapter's weights are missing or damaged.
        """
        source = resolve_model_source(name)
        try:
            if load_config(source).get("kind") != _MODEL_KIND:
                return None
        except ModelLoadError:
            return None  # loading it as a full model reports the cause
        return cls.load(Path(source if Path(source).is_dir() else snapshot_download(str(source))))

    @classmethod
    def load(cls, directory: Path) -> "Adapter":
        """Load the adapter in `directory`.

        Raises:
            ModelLoadError: if its files are missing or damaged.
        """
        config, tensors = load_model(directory)
        names = {name.rpartition("/")[0] for name in tensors}
        factors = {name: (tensors[f"{name}/left"], tensors[f"{name}/right"]) for name in names}
        return cls(
            factors=factors, directory=directory, **{name: config[name] for name in _CONFIG_FIELDS}
        )

    def save(self, directory: Path) -> None:
        """Save the adapter in `directory`, with the factors in float16.

        Raises:
            InvalidArgument: if `directory` contains another kind of model.
        """
        config = {name: getattr(self, name) for name in _CONFIG_FIELDS}
        tensors = {
            f"{name}/{side}": factor.half()
            for name, pair in self.factors.items()
            for side, factor in zip(("left", "right"), pair, strict=True)
        }
        save_model(directory, {"kind": _MODEL_KIND, **config}, tensors)

    @torch.no_grad()
    def merge_into(self, model: nn.Module) -> None:
        """Add the updates to the weights of `model` in place, so that inference has no overhead.

        Raises:
            ModelLoadError: if `model` lacks one of the weights, or has it in another shape.
        """
        weights = dict(model.named_parameters())
        for name, (left, right) in self.factors.items():
            weight = weights.get(name)
            shape = (len(left), right.shape[1])
            if weight is None or weight.shape != shape:
                raise ModelLoadError(
                    f"the adapter does not fit {self.base}, which has no {name} of shape {shape}"
                )
            update = left.to(weight.device, torch.float32) @ right.to(weight.device, torch.float32)
            weight.copy_(update.add_(weight))
