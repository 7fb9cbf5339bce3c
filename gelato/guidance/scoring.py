"""The floating-point half of a step: the look-ahead of each token, and the steered scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from gelato.compiler.automata.automaton import CLOSE, MAY_CLOSE
from gelato.compiler.distances import UNREACHABLE_DISTANCE
from gelato.compiler.routes import END
from gelato.compiler.token_automaton import SPELLED_BAN_PENALTY
from gelato.guidance.packing import PackedPrograms
from gelato.guidance.rows import NODE, POSITION, SENTENCE_COUNT, STATE, Rows
from gelato.guidance.transitions import Transitions, compute_transitions
from pc_core.graphs import has_graphs

# A feasible token is never further below its row's best, so that sums of scores stay precise.
_MIN_RELATIVE_LOG_SCALE = -200.0


class Prediction(NamedTuple):
    """What the guide predicts for each row's next token.

    Attributes:
        log_ratios: [V, rows]; with `class_log_scales`, log p(constraint | prefix, v).
        class_log_scales: for each joint class, [rows, classes]; -inf where it is infeasible.
        marginals: p(v | prefix), [V, rows].
        is_rejected: the classes that break the constraint at any budget, [rows, classes].
        is_closing: the rows whose text is complete, and at a natural end.
        token_penalties: as in `Transitions`.
    """

    log_ratios: Tensor
    class_log_scales: Tensor
    marginals: Tensor
    is_rejected: Tensor
    is_closing: Tensor
    token_penalties: Tensor | None


class Scores(NamedTuple):
    """The result of one step.

    Attributes:
        values: the unnormalized steered log-probabilities [rows, V]; -inf where infeasible.
        is_live: the rows that have a feasible token and have not ended. The others score -inf.
        is_closing: as in `Prediction`.
        is_overruled: the rows whose likeliest token the constraint allows, but is not the best
            steered one, near the end of the budget. It is computed only if a program is masked.
    """

    values: Tensor
    is_live: Tensor
    is_closing: Tensor
    is_overruled: Tensor


def predict_tokens(packed: PackedPrograms, rows: Rows) -> Prediction:
    """Return the look-ahead of every next token of `rows`."""
    transitions = compute_transitions(packed, rows)
    remaining = (rows.budgets - rows.cursors[:, POSITION] - 1)[:, None]
    distances, is_closing = _apply_closing_rules(packed, rows, transitions.route_distances)
    weighted, edge_scales = _gather_futures(packed, rows, transitions, remaining)
    is_active = rows.cursors[:, STATE] != packed.finished_states[rows.programs]
    is_feasible = (distances <= remaining) & is_active[:, None]
    route_scales = edge_scales.gather(1, transitions.route_edges)
    route_scales.sub_(transitions.spells_ban, alpha=SPELLED_BAN_PENALTY)
    best = route_scales.masked_fill(~is_feasible, -torch.inf).amax(1, keepdim=True)
    route_scales = route_scales.maximum(best + _MIN_RELATIVE_LOG_SCALE).masked_fill_(
        ~is_feasible, -torch.inf
    )

    # A token that begins a character is scored as if it were finished in the most useful way.
    options = packed.options[rows.programs]
    scales, chosen = (
        route_scales.gather(1, options.flatten(1)).view_as(options).max(2, keepdim=True)
    )
    edges = transitions.route_edges.gather(1, options.gather(2, chosen)[..., 0])
    is_rejected = (
        (distances >= UNREACHABLE_DISTANCE).gather(1, options.flatten(1)).view_as(options).all(2)
    )
    classes = packed.get_token_classes(rows.programs, rows.cursors[:, NODE])[0]
    joint, marginals = packed.emissions.compute_sums(
        rows.beliefs, weighted, edges.gather(1, classes)
    )
    # Finite even for a token that the HMM never emits: only the automaton may forbid one.
    log_ratios = (
        (joint / marginals).nan_to_num_(nan=1).clamp_(min=torch.finfo(joint.dtype).tiny).log_()
    )
    return Prediction(
        log_ratios,
        scales[..., 0].gather(1, classes),
        marginals,
        is_rejected.gather(1, classes),
        is_closing,
        transitions.token_penalties,
    )


def compute_log_success(
    packed: PackedPrograms, prediction: Prediction, exponents: Tensor
) -> Tensor:
    """Return log p(constraint | prefix, v) times `exponents` [rows], as [rows, V]."""
    scales = prediction.class_log_scales
    scales = (scales * exponents[:, None]).where(scales.isfinite(), scales).T.contiguous()
    by_token = scales.index_select(0, packed.token_classes)
    log_success = by_token.addcmul_(prediction.log_ratios, exponents).T
    penalties = prediction.token_penalties
    return log_success if penalties is None else log_success + penalties


def compute_scores(
    packed: PackedPrograms, rows: Rows, log_probs: Tensor, has_guide_weights: bool
) -> Scores:
    """Steer the language model's `log_probs` [rows, V], which may be unnormalized.

    Args:
        has_guide_weights: whether any row uses the geometric mean.
    """
    prediction = predict_tokens(packed, rows)
    exponents = rows.lookahead_weights * (
        1 + rows.urgencies * rows.cursors[:, POSITION] / rows.budgets
    )
    log_success = compute_log_success(packed, prediction, exponents)
    # The ratios are no longer needed, and reusing their memory saves a CPU page faults.
    values = torch.add(log_probs, log_success, out=prediction.log_ratios.view(log_probs.shape))
    _merge_into_eos(packed, prediction, log_probs, values)
    if has_guide_weights:
        guide = prediction.marginals.T.clamp(min=torch.finfo(values.dtype).tiny).log_()
        guided = guide + log_success
        _merge_into_eos(packed, prediction, guide, guided)
        weights = rows.guide_weights[:, None]
        # At a weight of 0 or 1, what either side forbids comes out as NaN.
        values = values.mul_(1 - weights).addcmul_(guided, weights)
        values.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
    is_overruled = torch.zeros_like(prediction.is_closing)
    if any(program.masked for program in packed.programs):
        preferred = log_probs.argmax(1)
        is_rejected = prediction.is_rejected.gather(1, packed.token_classes[preferred, None])[:, 0]
        is_overruled = ~is_rejected & (values.argmax(1) != preferred) & ~prediction.is_closing
        is_overruled &= rows.cursors[:, POSITION] >= packed.near_end_positions[rows.programs]
    is_live = prediction.class_log_scales.isfinite().any(1)
    return Scores(values, is_live, prediction.is_closing, is_overruled)


def _apply_closing_rules(
    packed: PackedPrograms, rows: Rows, distances: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `distances` [rows, routes] without whitespace after a close, and the closing rows."""
    programs = rows.programs
    columns = packed.get_state_columns(programs, rows.cursors[:, STATE, None])
    sentence_count = rows.cursors[:, SENTENCE_COUNT] + columns.pending_sentences[:, 0]
    verdicts = columns.verdicts[:, 0] * (sentence_count >= packed.close_from[programs])
    is_complete = (
        (distances[:, END] == 0) & (rows.cursors[:, NODE] == 0) & packed.merges_into_eos[programs]
    )
    stops = (is_complete & (verdicts == CLOSE))[:, None] & packed.starts_with_space[programs]
    distances = distances.masked_fill(stops, UNREACHABLE_DISTANCE)
    only_ends = ~((distances < UNREACHABLE_DISTANCE) & packed.is_initial_route[programs]).any(1)
    return distances, is_complete & (only_ends | (verdicts >= MAY_CLOSE))


def _gather_futures(
    packed: PackedPrograms, rows: Rows, transitions: Transitions, remaining: Tensor
) -> tuple[Tensor, Tensor]:
    """Return beliefs times G after each edge [rows, edges, H], and its log scale [rows, edges].

    Several factors are taken to be independent, given the hidden state.
    """
    horizons = remaining
    log_priors: Tensor | float = 0.0
    if packed.length_model is not None:
        horizons, log_priors = packed.length_model.evaluate(
            rows.programs, transitions.counts, remaining
        )
    indices, log_scales = packed.tables.look_up(transitions.slots, horizons.clamp(min=0)[..., None])
    log_scales = log_scales.sum(2) + log_priors
    first, *others = indices.flatten(0, 1).unbind(1)
    futures = packed.tables.values.index_select(0, first)
    for factor_rows in others:
        futures *= packed.tables.values.index_select(0, factor_rows)
        peaks = futures.amax(1, keepdim=True)
        futures.div_(peaks).clamp_(min=torch.finfo(futures.dtype).tiny ** 0.5)
        log_scales += peaks.log().view_as(log_scales)
    return futures.view(*log_scales.shape, -1).mul_(rows.beliefs[:, None]), log_scales


def _merge_into_eos(
    packed: PackedPrograms, prediction: Prediction, log_probs: Tensor, values: Tensor
) -> None:
    """In closing rows, add the probability of the rejected tokens to the end tokens' `values`."""
    is_closing = prediction.is_closing
    # Selecting the few closing rows saves a CPU time, but an accelerator would have to be awaited.
    selects_rows = is_closing.is_cpu and not has_graphs(is_closing.device)
    indices = is_closing.nonzero()[:, 0] if selects_rows else slice(None)
    is_rejected = prediction.is_rejected[indices]
    if not len(is_rejected) or not len(packed.end_tokens):
        return
    log_probs = log_probs[indices]
    is_merged = is_rejected.index_select(1, packed.token_classes).index_fill_(
        1, packed.end_tokens, True
    )
    total = log_probs.where(is_merged, -torch.inf).logsumexp(1, keepdim=True)
    # An end token that another processor has banned stays banned.
    gains = (total - log_probs[:, packed.end_tokens].logsumexp(1, keepdim=True)).nan_to_num_(
        0, 0, 0
    )
    row_gains = values.new_zeros(len(values), 1)
    row_gains[indices] = gains * is_closing[indices, None]
    values[:, packed.end_tokens] += row_gains
