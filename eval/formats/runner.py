"""Runs one case at one budget through every method."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from eval.formats.cases import Case
from eval.formats.peers import Engine
from eval.timing import time_call
from gelato import Constraint, Json, Regex, SteeredModel
from gelato.integrations.transformers.language_model import LanguageModel

LOOSE_BUDGET = 96
TIGHT_FACTOR = 2
PLAIN = "plain"
PROCESSOR = "processor"
GREEDY = "`lm.generate`, greedy"
BEAMS = "`lm.generate`, beams"


class Run(NamedTuple):
    """`seconds` includes compiling. `steps` counts the end token too."""

    case: str
    budget: int
    method: str
    text: str
    valid: bool
    log_prob: float
    steps: int
    compile_seconds: float | None
    seconds: float


def create_constraint(case: Case) -> Constraint:
    return Regex(case.spec) if isinstance(case.spec, str) else Json(case.spec)


def compute_tight_budget(lm: SteeredModel, case: Case) -> int:
    """Return twice the tokens of the shortest valid text, plus one for the end token."""
    return TIGHT_FACTOR * lm.compiler.find_min_tokens(create_constraint(case)) + 1


def generate_greedily(lm: SteeredModel, inputs: Any, **options: Any) -> list[int]:
    """Return the new tokens of `model.generate` for the one prompt in `inputs`."""
    (row,) = lm.model.generate(**inputs.to(lm.model.device), do_sample=False, **options)
    return list(row[inputs.input_ids.shape[1] :].tolist())


def run_case(
    lm: SteeredModel, peers: dict[str, Engine], case: Case, budget: int, runs_beams: bool
) -> Iterator[Run]:
    """All but BEAMS decode greedily. Plain generation takes as many steps as the processor."""
    language_model = LanguageModel(lm.model, lm.tokenizer)
    prompt = language_model.render_chat(case.message)
    inputs = lm.tokenizer([prompt], return_tensors="pt")
    prompt_tokens = inputs.input_ids[0].tolist()
    generate = partial(generate_greedily, lm, inputs)

    def create_run(
        method: str, tokens: list[int], compile_seconds: float | None, seconds: float
    ) -> Run:
        tokens = [token for token in tokens if token not in language_model.end_tokens]
        text = lm.tokenizer.decode(tokens)
        (log_prob,) = language_model.compute_log_probs(prompt_tokens, [tokens])
        steps = min(budget, len(tokens) + 1)
        valid = case.accepts(text)
        return Run(
            case.name, budget, method, text, valid, log_prob, steps, compile_seconds, seconds
        )

    def run_processor(method: str, create_processor: Callable[[], Any]) -> Run:
        lm.compiler.clear_cache()
        compile_seconds, processor = time_call(create_processor)
        seconds, tokens = time_call(
            partial(generate, max_new_tokens=budget, logits_processor=[processor])
        )
        return create_run(method, tokens, compile_seconds, compile_seconds + seconds)

    def run_directly(method: str, num_beams: int | None) -> Run:
        lm.compiler.clear_cache()
        seconds, results = time_call(
            lambda: lm.generate(create_constraint(case), prompt, 1, budget, num_beams=num_beams)
        )
        return create_run(method, results[0].token_ids, None, seconds)

    steered = run_processor(
        PROCESSOR, lambda: lm.processor(create_constraint(case), inputs, budget)
    )
    yield steered
    seconds, tokens = time_call(
        partial(generate, max_new_tokens=steered.steps, min_new_tokens=steered.steps)
    )
    yield create_run(PLAIN, tokens, None, seconds)._replace(steps=steered.steps)
    yield run_directly(GREEDY, 1)
    for name, engine in peers.items():
        yield run_processor(name, partial(engine, case))
    if runs_beams:
        yield run_directly(BEAMS, None)
