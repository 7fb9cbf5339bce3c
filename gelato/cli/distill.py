"""`gelato distill`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gelato
from gelato.cli.progress import configure_progress_bars
from gelato.distillation.config import DistillationConfig
from pc_core.commands import Device, DistillSeed, Epochs, GuideFolder
from pc_core.launch import is_first_process

_DEFAULTS = DistillationConfig()


def distill(
    model: Annotated[str, Argument(help="A causal language model: a hub id or a directory.")],
    output: GuideFolder,
    prompts: Annotated[Path | None, Option(help="A file of prompts to continue.")] = None,
    chat: Annotated[bool, Option("--chat", help="The prompts are a user's messages.")] = False,
    tokens: Annotated[int, Option(help="The number of tokens to sample.")] = _DEFAULTS.tokens,
    length: Annotated[int, Option(help="The maximum tokens in a sample.")] = _DEFAULTS.length,
    batch_size: Annotated[
        int | None, Option(help="The samples per shard; the default depends on the device.")
    ] = _DEFAULTS.batch_size,
    states: Annotated[int, Option(help="The HMM's hidden states.")] = _DEFAULTS.states,
    epochs: Epochs = _DEFAULTS.epochs,
    transitions: Annotated[int, Option(help="Transitions kept.")] = _DEFAULTS.transitions,
    emissions: Annotated[int, Option(help="Emissions kept.")] = _DEFAULTS.emissions,
    seed: DistillSeed = _DEFAULTS.seed,
    device: Device = None,
) -> None:
    """Distil a guide from a language model. Run it again to resume."""
    configure_progress_bars()
    guide = gelato.distill(
        model,
        output,
        prompts=prompts,
        chat=chat,
        device=device,
        tokens=tokens,
        length=length,
        batch_size=batch_size,
        states=states,
        epochs=epochs,
        transitions=transitions,
        emissions=emissions,
        seed=seed,
    )
    score = guide.metadata["held_out_log_prob"]
    if is_first_process():
        summary = f"{guide.states} states, held-out log-likelihood {score:.3f} nats per token"
        print(f"{output}: {summary}")
