"""A language model joined with its guide: the library's entry point."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gelato.compiler.compiled import CompiledConstraint
from gelato.compiler.compiler import Compiler
from gelato.config.budget import MIN_BUDGET, estimate_budget
from gelato.config.defaults import ModelProfile
from gelato.config.generation import GenerationConfig
from gelato.constraints import Constraint
from gelato.decoding.decoder import Job
from gelato.decoding.explain import explain_tokens
from gelato.decoding.hypotheses import SearchDecoder
from gelato.decoding.infill import SAMPLES_PER_RESULT, Gap
from gelato.decoding.loop import decode_requests, run_decoder, stream_text
from gelato.decoding.requests import Prompt, RequestFactory, is_single_prompt
from gelato.decoding.rerank import rerank_texts
from gelato.decoding.sampling import SamplingDecoder
from gelato.decoding.smc import ParticleSearch, create_posterior
from gelato.distillation.unigram import estimate_unigram_guide
from gelato.errors import InvalidArgument, TooLarge, Unsatisfiable, UnsupportedModel
from gelato.guidance.loading import find_guide
from gelato.integrations.transformers.generate_kwargs import (
    get_default_budget,
    merge_generate_kwargs,
)
from gelato.integrations.transformers.language_model import LanguageModel
from gelato.integrations.transformers.logits_processor import SteeringProcessor, remove_padding
from gelato.integrations.transformers.lora import Adapter
from gelato.limits import MAX_ROWS
from gelato.results import Posterior, Result, Step
from gelato.tokenization.vocabulary import Vocabulary, compute_fingerprint
from pc_core import HMM
from pc_core.checks import validate_integer
from pc_core.random import make_generator


def load(
    model: str | Path = "openai-community/gpt2",
    *,
    guide: str | Path | HMM | None = None,
    reranker: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> "SteeredModel":
    """Load a causal language model, with its guide.

    Args:
        model: a hub id, a folder, "commongen" or "commongen-supervised".
        guide: a folder, a hub id, an `HMM`, or "none" for the one-state look-ahead. By default
            the bundled guide for the model's vocabulary, or else one state and a warning.
        reranker: a second model with the same vocabulary, to rerank what beam search finds.
        device: by default CUDA where there is one.
        dtype: the language model's; by default float32 on a CPU, and the checkpoint's on a GPU.

    Raises:
        ModelLoadError: if either cannot be loaded.
        UnsupportedModel: if the guide or the reranker is for another vocabulary.
    """
    language_model = LanguageModel.load(model, device, dtype)
    adapter = language_model.adapter
    if reranker is None and adapter is not None and adapter.reranker is not None:
        reranker = adapter.directory / adapter.reranker
    second_model = None if reranker is None else LanguageModel.load(reranker, device, dtype)
    return SteeredModel(
        language_model.model, language_model.tokenizer, guide, adapter, second_model
    )


class SteeredModel:
    """Writes text that meets constraints. `load` makes one; so can a model that is already loaded.

    Args:
        model: a causal language model of `transformers`.
        tokenizer: its tokenizer. It is given a pad token, if it has none, and left padding.
        guide: as in `load`.
        adapter, reranker: for `load` to pass.

    Attributes:
        compiler: caches the automata of the constraints that were used most recently.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        guide: str | Path | HMM | None = None,
        adapter: Adapter | None = None,
        reranker: LanguageModel | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._language_model = language_model = LanguageModel(model, tokenizer, adapter)
        hmm = find_guide(guide, language_model)
        self.guide = estimate_unigram_guide(language_model) if hmm is None else hmm
        size = self.guide.vocab_size
        if reranker and compute_fingerprint(reranker.tokenizer, size) != compute_fingerprint(
            tokenizer, size
        ):
            raise UnsupportedModel("the reranker has another vocabulary than the model")
        if reranker and reranker.reads_keywords:
            raise UnsupportedModel("a model that reads keywords cannot be the reranker")
        self._reranker = reranker
        end_tokens = language_model.end_tokens
        self.vocabulary = Vocabulary.from_tokenizer(language_model.encoder, end_tokens, size)
        self.compiler = Compiler(self.vocabulary, self.guide.states)
        profile = ModelProfile(
            self.vocabulary.encode,
            language_model.context_length,
            is_chat=bool(tokenizer.chat_template),
            has_reranker=reranker is not None,
            tuned_defaults={} if adapter is None else adapter.defaults,
        )
        self._requests = RequestFactory(language_model, self.guide, self.compiler, profile)
        tokenizer.padding_side = "left"
        if tokenizer.pad_token is None:
            tokenizer.pad_token_id = [*end_tokens, tokenizer.unk_token_id or 0][0]
        if model.generation_config.pad_token_id is None:
            model.generation_config.pad_token_id = tokenizer.pad_token_id

    def compile_constraint(self, constraint: Constraint) -> CompiledConstraint:
        """Compile `constraint` ahead of its use. The result is accepted wherever a constraint is.

        Every method also caches what it compiles, but that cache is bounded.

        Raises:
            Unsatisfiable: if no text meets the constraint.
            TooLarge: if it is past the limits.
        """
        if not isinstance(constraint, Constraint):
            raise InvalidArgument(
                f"expected a constraint, such as Contains('dog'), not {constraint!r}"
            )
        return self.compiler.compile_constraint(constraint)

    def generate(
        self,
        constraint: Constraint | Sequence[Constraint],
        prompt: Prompt | Sequence[Prompt] = "",
        n: int | None = 1,
        max_new_tokens: int | None = None,
        do_sample: bool = False,
        num_beams: int | None = None,
        seed: int | None = None,
        weight: float | None = None,
        *,
        temperature: float = 1.0,
        top_k: int = 50,
        no_repeat_ngram_size: int | None = None,
        length_reward: float | None = None,
        urgency: float | None = None,
        prompted: bool | None = None,
        rerank: bool | None = None,
        explain: bool = False,
    ) -> list[Any]:
        """Return a `Result` for each of `n` continuations of `prompt` that meet `constraint`.

        Given a list of constraints or of prompts, or both, it returns a list for each. Beam search
        returns distinct texts, best first, and fewer than `n` if it finds no more.

        An argument of None takes a default that suits the constraint and the model, by the table in
        docs/generating.md.

        Args:
            constraint: what the continuation must meet.
            prompt: a text to continue, or a chat model's list of messages.
            n: None returns every text that the search for the best one finished, up to 32.
            max_new_tokens: the budget, within which the constraint holds.
            do_sample: sample instead of searching.
            num_beams: 1 without sampling is greedy.
            seed: for sampling; torch's global generator is neither read nor changed.
            weight: None for the Bayes rule, or the guide's share, from 0 to 1, in the geometric
                mean. Use about 0.3 with a model that was prompted or tuned for the task.
            temperature, top_k: for sampling, applied after steering. A `top_k` of 0 keeps all.
            no_repeat_ngram_size: avoid repeating a run of this many tokens, unless the constraint
                needs it; 0 is off.
            length_reward: the nats that each token earns when beam search ranks finished texts.
            urgency: how strongly a text is steered to its keywords before the end; 0 is the plain
                rule.
            prompted: the prompt describes the format, so the guide weighs only the probability of
                finishing it in time.
            rerank: pass what beam search finds through `rerank`.
            explain: fill each result's `steps`.

        Raises:
            Unsatisfiable, TooLarge, ContextOverflow, InvalidArgument: before the model runs.
            NoFeasibleToken: if the model gives probability 0 to every token that is allowed.
        """
        config = GenerationConfig(
            max_new_tokens,
            n=1 if n is None else n,
            do_sample=do_sample,
            num_beams=num_beams,
            weight=weight,
            temperature=temperature,
            top_k=top_k,
            no_repeat_ngram_size=no_repeat_ngram_size,
            length_reward=length_reward,
            urgency=urgency,
            prompted=prompted,
            rerank=rerank,
        )
        requests = self._requests.create_requests(constraint, prompt, config)
        batch = decode_requests(self.model, self.guide, requests, self._make_generator(seed))
        for request, results in zip(requests, batch, strict=True):
            if request.config.decoding.rerank:
                results[:] = self.rerank(results, request.prompt)
            results[:] = results[:n]
            for index, result in enumerate(results if explain else ()):
                steps = explain_tokens(self.model, self.guide, request, result.token_ids)
                results[index] = replace(result, steps=steps)
        return (
            batch[0] if is_single_prompt(prompt) and isinstance(constraint, Constraint) else batch
        )

    def stream(
        self,
        constraint: Constraint,
        prompt: Prompt = "",
        max_new_tokens: int | None = None,
        do_sample: bool = False,
        seed: int | None = None,
        weight: float | None = None,
        *,
        temperature: float = 1.0,
        top_k: int = 50,
        urgency: float | None = None,
        prompted: bool | None = None,
    ) -> Iterator[str]:
        """Return the pieces of one greedy or sampled text, each as soon as it is written.

        The arguments are those of `generate`. A refusal comes from this call, before any piece.
        """
        config = GenerationConfig(
            max_new_tokens,
            do_sample=do_sample,
            num_beams=1,
            weight=weight,
            temperature=temperature,
            top_k=top_k,
            urgency=urgency,
            prompted=prompted,
        )
        job = Job(self._requests.create_request(constraint, prompt, config), width=1)
        return stream_text(
            self.model, SamplingDecoder([job], self.guide, self._make_generator(seed))
        )

    def infill(
        self,
        prefix: str,
        suffix: str,
        constraint: Constraint | None = None,
        n: int = 1,
        max_new_tokens: int | None = None,
        do_sample: bool = False,
        num_beams: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> list[Result]:
        """Return `n` gaps such that `prefix + result.text + suffix` reads well.

        `constraint` and `max_new_tokens` apply to the gap alone. All else is as in `generate`.
        """
        gap = Gap(prefix, suffix, constraint, self._language_model, self.vocabulary)
        config = GenerationConfig(max_new_tokens, n, do_sample, num_beams, **options)
        config = replace(
            config,
            max_new_tokens=config.max_new_tokens and config.max_new_tokens + gap.head_length,
            n=config.n * SAMPLES_PER_RESULT if do_sample else config.n,
        )
        request = self._requests.create_request(gap.constraint, gap.prompt, config)
        generator = self._make_generator(seed)
        (candidates,) = decode_requests(self.model, self.guide, [request], generator)
        return gap.select_results(candidates, n, generator if do_sample else None)

    def posterior(
        self,
        constraint: Constraint,
        prompt: Prompt = "",
        particles: int = 128,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> Posterior:
        """Return weighted samples of the model's own texts that meet `constraint`, and its chance.

        Both converge as `particles` grows, whatever the guide. The texts are those of plain
        sampling at temperature 1: in any spelling, and ended only by an end token or the budget.
        The other arguments, and the errors, are those of `generate`.
        """
        if (width := validate_integer("particles", particles, minimum=1)) > MAX_ROWS:
            raise TooLarge(f"{particles} particles are past the limit of {MAX_ROWS}")
        config = GenerationConfig(max_new_tokens, do_sample=True, literal=True)
        job = Job(self._requests.create_request(constraint, prompt, config), width)
        decoder = SearchDecoder(ParticleSearch, [job], self.guide, self._make_generator(seed))
        return create_posterior(run_decoder(self.model, decoder)[0])

    def explain(
        self,
        constraint: Constraint,
        token_ids: Sequence[int] | Tensor,
        prompt: Prompt = "",
        max_new_tokens: int | None = None,
        weight: float | None = None,
        *,
        urgency: float = 0.0,
        prompted: bool | None = None,
    ) -> list[Step]:
        """Return what a processor with these arguments does to each token of a continuation.

        Args:
            token_ids: the continuation, without its prompt. All else is as in `generate`.

        Raises:
            InvalidArgument: if steering could not have written it.
        """
        config = GenerationConfig(max_new_tokens, weight=weight, urgency=urgency, prompted=prompted)
        request = self._requests.create_request(constraint, prompt, config)
        return explain_tokens(self.model, self.guide, request, list(map(int, token_ids)))

    def rerank(self, results: Sequence[Result], prompt: str = "") -> list[Result]:
        """Reorder the results of one beam search, the one that shares most with the others first.

        Each counts by its probability; with a reranker, by the geometric mean of the two models'.
        """
        return rerank_texts(results, prompt, self._reranker)

    def processor(
        self,
        constraint: Constraint | Sequence[Constraint],
        inputs: Mapping[str, Any] | Tensor,
        max_new_tokens: int | None = None,
        weight: float | None = None,
        *,
        urgency: float = 0.0,
        prompted: bool | None = None,
    ) -> SteeringProcessor:
        """Return a logits processor for `model.generate(**inputs, max_new_tokens=...)`.

        `build_generate_kwargs` returns it together with the matching arguments.

        Args:
            constraint: one for all prompts, or a list with one for each.
            inputs: the tokenizer's output, padded on the left, or the token ids alone.
            max_new_tokens: at most what `model.generate` is given. The default is its default: that
                of the model's generation config, or else 20.
            weight, urgency, prompted: as in `generate`.

        Raises:
            Unsatisfiable, TooLarge: before the model runs.
        """
        config = GenerationConfig(max_new_tokens, weight=weight, urgency=urgency, prompted=prompted)
        if max_new_tokens is not None:
            return self._make_processor(constraint, inputs, config)
        budget = get_default_budget(self.model, remove_padding(inputs)[0].shape[1])
        hint = (
            f"model.generate stops after {budget} new tokens by default; pass max_new_tokens to "
            "both calls, or call model.generate(**lm.build_generate_kwargs(constraint, inputs))"
        )
        try:
            processor = self._make_processor(
                constraint, inputs, replace(config, max_new_tokens=budget)
            )
        except Unsatisfiable as error:
            if error.min_tokens is None:
                raise
            raise Unsatisfiable(f"{error}. {hint}", error.min_tokens) from None
        parts = [constraint] if isinstance(constraint, Constraint) else constraint
        suitable = max(estimate_budget(part.source, 0, self.vocabulary.encode) for part in parts)
        if suitable > max(MIN_BUDGET, 2 * budget):
            warnings.warn(f"the text will be cut short: {hint}", stacklevel=2)
        return processor

    def build_generate_kwargs(
        self,
        constraint: Constraint | Sequence[Constraint],
        inputs: Mapping[str, Any] | Tensor,
        max_new_tokens: int | None = None,
        weight: float | None = None,
        *,
        urgency: float = 0.0,
        prompted: bool | None = None,
        **generate_kwargs: Any,
    ) -> dict[str, Any]:
        """Return all arguments for `model.generate(**kwargs)`, so that none can end a text early.

        Args:
            constraint, inputs, weight, urgency, prompted: as in `processor`.
            max_new_tokens: by default to suit the constraints, as in `generate`.
            generate_kwargs: further arguments of `model.generate`, such as `num_beams`. The
                processors in `logits_processor` run before ours.

        Raises:
            InvalidArgument: if an argument, such as `stop_strings`, could end a text early.
        """
        config = GenerationConfig(max_new_tokens, weight=weight, urgency=urgency, prompted=prompted)
        processor = self._make_processor(constraint, inputs, config)
        return merge_generate_kwargs(processor, inputs, self.vocabulary.end_tokens, generate_kwargs)

    def full_prompt(self, constraint: Constraint, prompt: Prompt = "") -> str:
        """Return what the model reads: a chat in its template, or a text after any keywords."""
        return self._requests.render_prompt(constraint, prompt)

    def _make_processor(
        self,
        constraint: Constraint | Sequence[Constraint],
        inputs: Mapping[str, Any] | Tensor,
        config: GenerationConfig,
    ) -> SteeringProcessor:
        input_ids, prompts = remove_padding(inputs)
        config = replace(config, num_beams=1)
        requests = self._requests.create_from_tokens(constraint, prompts, config)
        # `generate` runs all rows for as many steps as the longest, so all must fit the context.
        max_budget = min(request.max_budget for request in requests)
        if any(request.config.budget > max_budget for request in requests):
            config = replace(config, max_new_tokens=max_budget)
            requests = self._requests.create_from_tokens(constraint, prompts, config)
        return SteeringProcessor(input_ids, [request.row for request in requests], self.guide)

    def _make_generator(self, seed: int | None) -> torch.Generator:
        return make_generator(seed, self.guide.device)
