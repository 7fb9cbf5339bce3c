"""The stages that make the models: adapting the language model, and distilling its guides."""

import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gelato
from eval.commongen.curriculum import build_curriculum
from eval.commongen.sets import ConceptSet
from eval.commongen.training import Example, LoraTrainer
from gelato.integrations.transformers.language_model import LanguageModel
from gelato.integrations.transformers.lora import Adapter
from pc_core.files import CONFIG, digest, read_json

ADAPTER_NAMES = {"unsupervised": "commongen", "supervised": "commongen-supervised"}
GUIDE_TOKEN_COUNT = 1_200_000
GUIDE_STATE_COUNT = 2048
DISTILLATION_OPTIONS = {
    "length": 32,
    "batch_size": 1024,
    "transitions": 200_000,
    "emissions": 550_000,
}


@dataclass(frozen=True)
class Recipe:
    """An adapter's hyperparameters. The field names are keys of its saved metadata.

    Attributes:
        broad, narrow: the epoch counts of `build_curriculum`.
        rate: the peak learning rate.
    """

    rank: int
    broad: int
    narrow: int
    rate: float = 6e-4
    seed: int = 0


RECIPES = {"unsupervised": Recipe(8, 0, 2), "supervised": Recipe(16, 1, 3)}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "unsupervised": {"length_reward": 0.3, "rerank": True},
    "supervised": {"length_reward": 0.3, "rerank": True, "weight": 0.2},
}


def train_adapter(
    base: str,
    setting: str,
    sets: list[ConceptSet],
    recipe: Recipe,
    output_directory: Path,
    device: str | None,
) -> None:
    """Tune `base` on the training sets, and save the adapter in `output_directory`."""
    directory = output_directory / ADAPTER_NAMES[setting]
    is_supervised = setting == "supervised"
    run_id = digest([base, asdict(recipe), sets])
    if (directory / CONFIG).exists():
        if Adapter.load(directory).metadata["run"] != run_id:
            raise ValueError(
                f"{directory} was trained with other settings; delete it or choose another --output"
            )
        return
    language_model = LanguageModel.load(base, device, None)
    if not language_model.end_tokens:
        raise ValueError(f"{base} has no end token")

    def encode_example(keywords: list[str], sentence: str) -> Example:
        prompt = language_model.render_keywords(keywords) if is_supervised else ""
        target = language_model.tokenizer.encode(sentence, add_special_tokens=False)
        return Example(
            language_model.encode_prompt(prompt, 1), [*target, language_model.end_tokens[0]]
        )

    epochs = build_curriculum(sets, recipe.broad, recipe.narrow, recipe.seed)
    trainer = LoraTrainer(language_model.model, recipe.rank, recipe.seed)
    checkpoint = output_directory / f"tuning-{run_id}.safetensors"
    trainer.fit(
        [[encode_example(*example) for example in epoch] for epoch in epochs],
        recipe.rate,
        checkpoint,
    )
    command = ["python", "-m", "eval.commongen", "adapt", "--model", base]
    if recipe != RECIPES[setting]:
        command += map(str, ["--passes", recipe.broad, recipe.narrow, "--rate", recipe.rate])
    metadata = {"command": shlex.join(command), "run": run_id, **asdict(recipe)}
    adapter = Adapter(base, trainer.get_factors(), defaults=_DEFAULTS[setting], metadata=metadata)
    if is_supervised:
        unsupervised = f"../{ADAPTER_NAMES['unsupervised']}"
        adapter = replace(
            adapter, reads_keywords=True, guide=f"{unsupervised}/guide", reranker=unsupervised
        )
    adapter.save(directory)
    checkpoint.unlink(missing_ok=True)


def distill_guide(
    model: str,
    work_directory: Path,
    guide_directory: Path,
    state_count: int,
    token_count: int,
    device: str | None,
) -> None:
    """Save a guide for `model`. All sizes share the samples in `work_directory`."""
    options = {"states": state_count, "tokens": token_count, **DISTILLATION_OPTIONS}
    if (guide_directory / CONFIG).exists():
        command = read_json(guide_directory / CONFIG)["metadata"]["command"]
        if all(f"--{name} {options[name]} " in command for name in ("states", "tokens")):
            return
    guide = gelato.distill(
        model,
        work_directory,
        prompts=None,
        chat=False,
        device=device,
        progress=True,
        distributed=True,
        **options,
    )
    guide.save(guide_directory)
