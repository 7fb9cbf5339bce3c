"""`distill`: runs the stages in order. Each resumes from its files in the work directory."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from gelato.distillation.chat_prompts import DEFAULT_CHAT_PROMPTS
from gelato.distillation.checkpoint import TrainingState, broadcast_state, load_checkpoint
from gelato.distillation.config import DistillationConfig
from gelato.distillation.corpus import CONTEXT_TOKENS, Corpus, ShardConfig
from gelato.distillation.initialization import compute_initial_counts
from gelato.distillation.teacher import (
    choose_batch_size,
    compute_weights_fingerprint,
    optimize_for_sampling,
)
from gelato.distillation.training import Trainer
from gelato.errors import InvalidArgument
from gelato.inputs import read_prompts
from gelato.integrations.transformers.language_model import LanguageModel
from gelato.tokenization.vocabulary import compute_fingerprint
from pc_core import HMM
from pc_core.files import CONFIG, as_options, digest, interpreting, load_config, load_model
from pc_core.hmm.parameters import from_saved
from pc_core.processes import Processes, together
from pc_core.shards import Shards, prepare_output, recorded_recipe

type PromptSource = str | Path | Sequence[str] | None


def distill(
    model: str | Path,
    output: str | Path,
    *,
    prompts: PromptSource = None,
    chat: bool = False,
    device: str | torch.device | None = None,
    progress: bool = True,
    distributed: bool = True,
    **options: Any,
) -> HMM:
    """Distil a guide from a causal language model, save it, and return it.

    Calling it again resumes. The samples remain in `output/work`, and are reused by a run with more
    `tokens` or other `states`.

    Args:
        model: a hub id or a directory.
        output: the directory for the guide.
        prompts: a file or a list of prompts to continue. By default samples begin at the start
            token, or a chat model answers built-in prompts.
        chat: the prompts are a user's messages, to be rendered with the model's chat template.
        device: by default CUDA if it is available.
        progress: show progress bars.
        distributed: under `accelerate launch`, all processes make this call and share the work.
        options: the integer fields of `DistillationConfig`, such as `tokens` and `states`.

    Raises:
        InvalidArgument: if an option is invalid, or `output` contains another kind of model, or
            samples of another model, prompts, `length`, `batch_size` or `seed`.
        InvalidInputFile: if the file of prompts is malformed.
        ModelLoadError, UnsupportedModel: if the model cannot be loaded, or cannot be run.
        ContextOverflow: if a prompt and `length` tokens exceed the model's context length.
    """
    with together(distributed) as processes:
        config = DistillationConfig(**options)
        output = Path(output)
        processes.require_same(options=asdict(config))
        work_directory = prepare_output(output, "hmm", processes)
        texts = _load_prompts(prompts)
        teacher = LanguageModel.load(model, device, None)
        prompt_tokens = _encode_prompts(teacher, texts, chat, config.length)
        batch_size = config.batch_size or processes.on_first(
            lambda: (
                recorded_recipe(work_directory).get("batch_size")
                or choose_batch_size(teacher.model, max(map(len, prompt_tokens)), config)
            )
        )
        config = replace(config, batch_size=batch_size)
        shard_config = ShardConfig(config.length, batch_size, config.seed)
        corpus_key = {
            "model": [str(model), compute_weights_fingerprint(teacher.model)],
            "prompts": digest(prompt_tokens),
            **shard_config._asdict(),
        }
        shards = Shards(work_directory, corpus_key, processes)
        corpus = Corpus(shards, shard_config, teacher.model.device)
        run_id = digest([corpus_key, asdict(config)])
        training_directory = work_directory / f"training-{run_id}"
        if not processes.on_first(lambda: _is_run_finished(output, run_id)):
            metadata = {
                "model": str(model),
                "vocabulary": compute_fingerprint(teacher.tokenizer, teacher.logit_count),
                "command": _format_command(model, prompts, chat, config),
                "run": run_id,
            }
            show_progress = progress and processes.first
            _sample_corpus(teacher, prompt_tokens, corpus, config.tokens, show_progress)
            state, best_directory = _train_hmm(
                teacher, corpus, config, training_directory, processes, show_progress
            )
            processes.on_first(lambda: _save_guide(best_directory, state, metadata, output))
        processes.on_first(lambda: shutil.rmtree(training_directory, ignore_errors=True))
        return _broadcast_guide(output, processes)


def _load_prompts(source: PromptSource) -> Sequence[str] | None:
    texts = read_prompts(Path(source)) if isinstance(source, str | Path) else source
    if texts is not None and not texts:
        raise InvalidArgument("there are no prompts")
    return texts


def _encode_prompts(
    teacher: LanguageModel, texts: Sequence[str] | None, is_chat: bool, sample_length: int
) -> list[list[int]]:
    if is_chat or (texts is None and teacher.tokenizer.chat_template):
        texts = list(map(teacher.render_chat, texts or DEFAULT_CHAT_PROMPTS))
    # Clustering passes each whole row of a shard to the model, after a start token.
    required_tokens = sample_length + 1 + (CONTEXT_TOKENS if texts else 0)
    return [teacher.encode_prompt(text, required_tokens) for text in texts or [""]]


def _is_run_finished(output_directory: Path, run_id: str) -> bool:
    if not (output_directory / CONFIG).exists():
        return False
    metadata = load_config(output_directory).get("metadata")
    return isinstance(metadata, dict) and metadata.get("run") == run_id


def _sample_corpus(
    teacher: LanguageModel,
    prompts: list[list[int]],
    corpus: Corpus,
    token_count: int,
    show_progress: bool,
) -> None:
    optimize_for_sampling(teacher.model)
    with tqdm(
        desc="sampling", total=token_count, unit="token", unit_scale=True, disable=not show_progress
    ) as progress_bar:
        corpus.sample_shards(teacher, prompts, token_count, progress_bar.update)


def _train_hmm(
    teacher: LanguageModel,
    corpus: Corpus,
    config: DistillationConfig,
    directory: Path,
    processes: Processes,
    show_progress: bool,
) -> tuple[TrainingState, Path]:
    """Return the final state of EM and the directory of the best model. Frees `teacher`."""
    trainer = Trainer(corpus, config, directory, processes)
    state = load_checkpoint(directory, corpus.device) if processes.first else None
    if processes.first and state is None:
        state = TrainingState(compute_initial_counts(teacher, corpus, config, show_progress))
        trainer.save_checkpoint(state)
    state = broadcast_state(state, corpus.device, processes)
    teacher.model.to("meta")  # EM may need its memory
    trainer.run_epochs(state, show_progress)
    return state, trainer.best_model_directory


def _save_guide(
    best_directory: Path, state: TrainingState, metadata: dict[str, str], output_directory: Path
) -> None:
    hmm = HMM.load(best_directory, "cpu")
    hmm.metadata = {
        **metadata,
        "training_tokens": state.counts.total,
        "held_out_log_prob": round(max(state.validation_scores), 4),
        "held_out_by_epoch": [round(score, 4) for score in state.validation_scores],
    }
    hmm.save(output_directory)


def _broadcast_guide(directory: Path, processes: Processes) -> HMM:
    """Load the guide in the first process, and return it in all."""
    local_config, local_tensors = load_model(directory) if processes.first else ({}, {})
    config = processes.on_first(lambda: local_config)
    tensors = processes.tensors_of_first(lambda: local_tensors)
    with interpreting(directory, "HMM"):
        return HMM(*from_saved(config, tensors))


def _format_command(
    model: str | Path, prompts: PromptSource, is_chat: bool, config: DistillationConfig
) -> str:
    """Return the command line that reproduces this run, with placeholders for local paths."""
    arguments = ["gelato", "distill", str(model), "-o", "FOLDER"]
    if prompts is not None:
        file_name = Path(prompts).name if isinstance(prompts, str | Path) else "FILE"
        arguments += ["--prompts", file_name]
    if is_chat:
        arguments.append("--chat")
    return shlex.join([*arguments, *as_options(asdict(config))])
