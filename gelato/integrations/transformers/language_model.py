"""A causal Hugging Face model with its tokenizer, and the properties that steering needs."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from gelato.errors import ContextOverflow, InvalidArgument, ModelLoadError, UnsupportedModel
from gelato.integrations.transformers.lora import Adapter, resolve_model_source
from gelato.integrations.transformers.precision import lower_precision
from gelato.integrations.transformers.runner.architecture import (
    get_context_length,
    get_input_device,
)
from gelato.integrations.transformers.runner.scoring import score_continuations
from gelato.integrations.transformers.special_tokens import (
    count_appended_tokens,
    find_end_of_turn_token,
)
from pc_core.checkpoints import check_weights, opening
from pc_core.devices import choose_device, choose_dtype
from pc_core.files import CONFIG

_MODEL_DESCRIPTION = "language model"
# Tokenizing takes hundreds of bytes per character, so a prompt's length is checked beforehand.
_MAX_CHARACTERS_PER_TOKEN = 256

type Messages = Sequence[Mapping[str, Any]]


def validate_prompt(prompt: object) -> str:
    """Return `prompt`, or raise InvalidArgument if it is not a string of valid Unicode."""
    if not isinstance(prompt, str):
        raise InvalidArgument(f"a prompt must be a string, not a {type(prompt).__name__}")
    if surrogate := re.search("[\ud800-\udfff]", prompt):
        raise InvalidArgument(
            f"a prompt has the surrogate code point {surrogate[0]!r}; check the text's encoding"
        )
    return prompt


def _load_pretrained(
    source: str | Path, dtype: str | torch.dtype, options: dict[str, bool]
) -> tuple[PreTrainedModel, Any]:
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=dtype,
        use_safetensors=True,
        # Mismatched weights are then listed in the report, and `check_weights` rejects them.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        # With peft installed, transformers looks for its files by these arguments alone.
        adapter_kwargs=options,
        trust_remote_code=False,
        **options,
    )
    check_weights(source, report)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
    # Without tokenizer files, transformers creates one that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelLoadError("it has no tokenizer")
    embedding_count = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > embedding_count:
        raise ModelLoadError(
            f"its tokenizer has {tokenizer.vocab_size:,} tokens, and it has {embedding_count:,} "
            "embeddings"
        )
    return model, tokenizer


@dataclass(frozen=True)
class LanguageModel:
    """A causal language model and its tokenizer.

    Attributes:
        adapter: the adapter that has been merged into `model`, if any.
    """

    model: PreTrainedModel
    tokenizer: Any
    adapter: Adapter | None = None

    @classmethod
    def load(
        cls, name: str | Path, device: str | torch.device | None, dtype: str | torch.dtype | None
    ) -> "LanguageModel":
        """Load a model from safetensors, without running any code from its repository.

        Args:
            name: a directory, a hub id or a bundled model's name. For an adapter, its base model is
                loaded, and the adapter is merged into it.
            device: by default CUDA if it is available.
            dtype: by default float32 on a CPU, and the checkpoint's on a GPU.

        Raises:
            InvalidArgument: if `device` or `dtype` is invalid.
            ModelLoadError: if the files are missing, damaged or inconsistent.
        """
        device = choose_device(device)
        dtype = choose_dtype(dtype) or (torch.float32 if device.type == "cpu" else None)
        load_dtype = "auto" if dtype is None or dtype.itemsize == 2 else dtype
        with opening(_MODEL_DESCRIPTION, source := resolve_model_source(name), CONFIG) as options:
            adapter = Adapter.find(source)
            if adapter is None:
                model, tokenizer = _load_pretrained(source, load_dtype, options)
        if adapter is not None:
            with opening(_MODEL_DESCRIPTION, adapter.base, CONFIG) as options:
                model, tokenizer = _load_pretrained(adapter.base, load_dtype, options)
            adapter.merge_into(model)
        if dtype is not None and dtype != model.dtype:
            lower_precision(model, dtype)
        return cls(model.to(device).eval(), tokenizer, adapter)

    @cached_property
    def encoder(self) -> Any:
        """A private copy of the tokenizer.

        A tokenizer keeps the padding and truncation of its last call, so that another thread's
        call could truncate a prompt.
        """
        return copy.deepcopy(self.tokenizer)

    @property
    def name(self) -> str:
        """The hub id or the directory of the base model."""
        return str(self.model.name_or_path)

    @property
    def guide_directory(self) -> Path | None:
        """The directory of the guide that was saved with the adapter, if there is one."""
        directory = None if self.adapter is None else self.adapter.directory / self.adapter.guide
        return directory if directory is not None and (directory / CONFIG).exists() else None

    @property
    def reads_keywords(self) -> bool:
        """Whether the model was fine-tuned on prompts from `render_keywords`."""
        return self.adapter is not None and self.adapter.reads_keywords

    @property
    def logit_count(self) -> int:
        """The width of the logits, which may differ from the size of the tokenizer."""
        return int(self.model.config.get_text_config().vocab_size)

    @property
    def device(self) -> torch.device:
        """The device of the model's inputs and logits, also when its weights are offloaded."""
        return get_input_device(self.model)

    @cached_property
    def context_length(self) -> int | None:
        """The number of positions available to a prompt and its new tokens; None if unlimited."""
        return get_context_length(self.model)

    @property
    def end_tokens(self) -> list[int]:
        """The EOS tokens of the generation config or tokenizer, and the chat's end of turn."""
        eos_tokens = self.model.generation_config.eos_token_id
        eos_tokens = eos_tokens if isinstance(eos_tokens, list | tuple) else [eos_tokens]
        tokens = self._filter_tokens(eos_tokens) or [self.tokenizer.eos_token_id]
        return self._filter_tokens([*tokens, self._end_of_turn_token])

    @cached_property
    def _end_of_turn_token(self) -> int | None:
        return find_end_of_turn_token(self.tokenizer)

    def _filter_tokens(self, tokens: Sequence[int | None]) -> list[int]:
        """Return the distinct `tokens` that the model has logits for."""
        return [t for t in dict.fromkeys(tokens) if t is not None and t < self.logit_count]

    @property
    def start_token(self) -> int | None:
        """The BOS token, or else the first end token; None if the model has neither."""
        bos_tokens = self.tokenizer.bos_token_id, self.model.generation_config.bos_token_id
        return next(iter(self._filter_tokens([*bos_tokens, *self.end_tokens])), None)

    def get_current_text(self, tokens: list[int]) -> list[int]:
        """Return the suffix of `tokens` after the last start or end token."""
        boundaries = {self.start_token, *self.end_tokens}
        return tokens[max((i + 1 for i, t in enumerate(tokens) if t in boundaries), default=0) :]

    def render_keywords(self, keywords: list[str]) -> str:
        """Return the prompt prefix that lists `keywords`. It ends with the start token."""
        boundary: str = self.tokenizer.decode(self.start_token)
        # Fine-tuning used lower case. A proper noun is recognised by fewer tokens when capitalised.
        spellings = ((f" {keyword.lower()}", f" {keyword}") for keyword in keywords)
        words = (min(pair, key=lambda x: len(self.encoder.tokenize(x))) for pair in spellings)
        return "".join([boundary, *words, boundary])

    def render_chat(self, chat: str | Messages) -> str:
        """Return `chat` in the model's chat template, up to the start of the answer.

        Args:
            chat: a user's message, or a list of messages. If the last one is the assistant's, the
                answer continues it.

        Raises:
            UnsupportedModel: if the model has no chat template.
            InvalidArgument: if the messages are malformed, or the template rejects them.
        """
        if not self.tokenizer.chat_template:
            raise UnsupportedModel(f"{self.name} has no chat template")
        messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else list(chat)
        if not messages or not all({"role", "content"} <= set(message) for message in messages):
            raise InvalidArgument(
                'a chat is a list of messages, each with a "role" and a "content"'
            )
        has_partial_answer = messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not has_partial_answer,
                continue_final_message=has_partial_answer,
            )
        except TemplateError as error:
            raise InvalidArgument(
                f"the model's chat template rejects these messages: {error}"
            ) from error
        return text

    def encode_prompt(self, prompt: str, new_tokens: int) -> list[int]:
        """Return the token ids of `prompt`; for an empty prompt, the start token.

        Raises:
            InvalidArgument: if `prompt` is not a string, or is empty and there is no start token.
            ContextOverflow: if the prompt and `new_tokens` more tokens exceed the context length.
        """
        text = validate_prompt(prompt)
        if self.context_length and len(text) > _MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise ContextOverflow(
                f"a prompt of {len(text):,} characters does not fit the model's context of "
                f"{self.context_length} tokens"
            )
        # A chat template inserts the BOS token itself, and it must not be added twice.
        bos_token = self.tokenizer.bos_token
        has_bos = bool(bos_token) and text.startswith(bos_token)
        tokens = self.encoder.encode(text, add_special_tokens=not has_bos, verbose=False)
        if not has_bos:  # an appended EOS would end the text that the model is to continue
            del tokens[len(tokens) - count_appended_tokens(self.encoder) :]
        tokens = tokens or [self.start_token]
        if tokens == [None]:
            raise InvalidArgument("this model has no start token, so it needs a prompt")
        # The last new token is never an input, so it takes no position.
        if self.context_length and len(tokens) + new_tokens - 1 > self.context_length:
            raise ContextOverflow(
                f"a prompt of {len(tokens)} tokens and {new_tokens} new ones do not fit the "
                f"model's context of {self.context_length}"
            )
        return list(tokens)

    def compute_log_probs(self, prompt: list[int], texts: list[list[int]]) -> list[float]:
        """Return the log-probability of each text after `prompt`."""
        return [sum(row, 0.0) for row in self.compute_token_log_probs(prompt, texts)]

    def compute_token_log_probs(
        self, prompt: list[int], texts: list[list[int]]
    ) -> list[list[float]]:
        """Return the log-probability of each token of each text after `prompt`."""
        return score_continuations(self.model, prompt, texts)
