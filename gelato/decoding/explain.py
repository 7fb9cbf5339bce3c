"""What steering did to each token of a text."""

import codecs
import math
from itertools import takewhile

import torch
from transformers import PreTrainedModel

from gelato.decoding.requests import Request
from gelato.errors import InvalidArgument
from gelato.guidance.batch_state import BatchState
from gelato.integrations.transformers.session import ModelSession
from gelato.results import Step
from pc_core import HMM


@torch.inference_mode()
def explain_tokens(
    model: PreTrainedModel, guide: HMM, request: Request, token_ids: list[int]
) -> list[Step]:
    """Steer along `token_ids`, and on to an end token if the budget has room for one.

    Raises:
        InvalidArgument: if steering could not have written the text.
    """
    budget = request.config.budget
    vocabulary = request.row.automaton.vocabulary
    tokens = list(takewhile(lambda token: token not in vocabulary.end_tokens, token_ids))
    if len(tokens) > budget:
        raise InvalidArgument(f"the text has {len(tokens)} tokens, and max_new_tokens is {budget}")
    # The end tokens count as one choice.
    choices = [[token] for token in tokens]
    if vocabulary.end_tokens and len(tokens) < budget:
        choices.append(vocabulary.end_tokens)
    batch = BatchState(guide)
    batch.add_rows([request.row])
    session = ModelSession(model, [request.tokens], budget)
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    steps = []
    for index, choice in enumerate(choices):
        log_probs = session.compute_log_probs(guide.vocab_size, guide.dtype)
        text = utf8.decode(vocabulary.join_bytes(choice))
        steered = -math.inf
        if max(choice) < guide.vocab_size:
            steered = float(batch.score(log_probs).values.log_softmax(1)[0, choice].logsumexp(0))
        if not steered > -math.inf:
            name = repr(text) if index < len(tokens) else "the end token"
            raise InvalidArgument(f"steering could not have written token {index + 1}, {name}")
        log_prob = float(log_probs[0, choice].logsumexp(0))
        success = math.exp(min(0, float(batch.predict_success()[0, choice[0]])))
        steps.append(Step(text, choice[0], log_prob, steered - log_prob, success))
        if index + 1 < len(choices):
            token = torch.tensor(choice, device=guide.device)
            batch.advance(token)
            session.advance(token)
    return steps
