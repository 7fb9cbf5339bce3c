"""The state of a batch of texts, each with its own constraint, budget and position."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gelato.compiler.token_automaton import TokenAutomaton
from gelato.config.steering import SteeringConfig
from gelato.errors import InvalidArgument
from gelato.guidance.packing import PackedPrograms, Program
from gelato.guidance.rows import CURSOR_WIDTH, LAZY_STATE, STATE, Rows
from gelato.guidance.scoring import Scores, compute_log_success, compute_scores, predict_tokens
from gelato.guidance.transitions import advance_cursors
from pc_core import HMM
from pc_core.graphs import Graphs

# An HMM forgets: earlier tokens of a prompt no longer move its belief.
PROMPT_TOKENS_READ = 64
_CPU_CHUNK_ROWS = 32


class RowSpec(NamedTuple):
    """One text that is to be written.

    Attributes:
        automaton: from `Compiler.select_automaton`, for the same `budget`.
        prompt: the tokens that the guide reads first.
    """

    automaton: TokenAutomaton
    budget: int
    prompt: Sequence[int] = ()
    steering: SteeringConfig = SteeringConfig()


class BatchState:
    """Scores the next token of many texts at once. Every decoding algorithm drives one.

    The state is tensors on the guide's device. Unless an automaton is lazy, `score` and `advance`
    never wait for the device, and run the same operations however many constraints there are. On
    CUDA they are replayed as graphs. An instance is not thread-safe.

    Args:
        hmm: the guide.
        history: the number of tokens that `rewind_rows` can undo.
    """

    def __init__(self, hmm: HMM, history: int = 0) -> None:
        self._hmm = hmm
        self._programs: list[Program] = []
        self._packed: PackedPrograms | None = None
        self._graphs = Graphs()
        self._has_guide_weights = False
        self._max_position = 0
        self._rows = self._create_rows([], [])
        # Past (cursors, beliefs), latest last, and each row's index in each; -1 if it is not there.
        self._snapshots: deque[tuple[Tensor, Tensor]] = deque(maxlen=history)
        self._ancestors = self._rows.cursors.new_empty(0, history)

    def __len__(self) -> int:
        return len(self._rows.programs)

    @property
    def cursors(self) -> Tensor:
        """The integer state of each row, [rows, CURSOR_WIDTH]; see `Rows`."""
        return self._rows.cursors

    def add_rows(self, specs: Sequence[RowSpec]) -> range:
        """Append one row for each of `specs`, and return their indices.

        The constraints that no row has any longer are freed.

        Raises:
            TooLarge: if a constraint's look-ahead tables are past the limit.
        """
        used, row_programs = self._rows.programs.unique(return_inverse=True)
        programs = [self._programs[index] for index in used.tolist()]
        numbers = {(p.automaton, p.budget, p.masked): index for index, p in enumerate(programs)}
        keys = [(spec.automaton, spec.budget, spec.steering.prompted) for spec in specs]
        for key in keys:
            if numbers.setdefault(key, len(programs)) == len(programs):
                programs.append(Program(*key, self._hmm))
        if programs != self._programs:
            self._packed = PackedPrograms(programs, self._hmm, self._packed)
            self._programs = programs
            self._graphs = Graphs()
        added = self._create_rows(specs, [numbers[key] for key in keys])
        start = len(self)
        self._rows = Rows(
            *map(torch.cat, zip(self._rows._replace(programs=row_programs), added, strict=True))
        )
        self._ancestors = torch.nn.functional.pad(self._ancestors, (0, 0, 0, len(specs)), value=-1)
        self._has_guide_weights |= any(spec.steering.weight is not None for spec in specs)
        return range(start, len(self))

    def select_rows(self, indices: Tensor | Sequence[int]) -> None:
        """Make row i a copy of row `indices[i]`. This reorders, forks and removes rows at once."""
        indices = torch.as_tensor(indices, dtype=torch.long, device=self._hmm.device)
        self._rows = Rows(*(tensor.index_select(0, indices) for tensor in self._rows))
        self._ancestors = self._ancestors.index_select(0, indices)

    def fork_rows(self, indices: Sequence[int]) -> range:
        """Append a copy of each of the rows `indices`, and return the indices of the copies."""
        start = len(self)
        self.select_rows([*range(start), *indices])
        return range(start, len(self))

    def remove_rows(self, indices: Sequence[int]) -> None:
        """Remove the rows `indices`; the others keep their order."""
        self.select_rows(sorted(set(range(len(self))).difference(indices)))

    def count_rewindable_tokens(self) -> int:
        """Return the number of tokens that `rewind_rows` can undo in every row."""
        return int((self._ancestors >= 0).sum(1).min())

    def rewind_rows(self, token_counts: Sequence[int]) -> None:
        """Undo the last `token_counts[i]` tokens of each row i.

        Raises:
            InvalidArgument: if a row's history is shorter than its count.
        """
        history = self._ancestors.tolist()
        cursors = self._rows.cursors.clone()
        beliefs = self._rows.beliefs.clone()
        for row, (count, ancestors) in enumerate(zip(token_counts, history, strict=True)):
            columns = [column for column, ancestor in enumerate(ancestors) if ancestor >= 0]
            if not 0 <= count <= len(columns):
                raise InvalidArgument(
                    f"row {row} can be rewound by {len(columns)} tokens, not {count}"
                )
            if count:
                column = columns[-count]
                snapshot = self._snapshots[column - len(ancestors)]
                cursors[row], beliefs[row] = (tensor[ancestors[column]] for tensor in snapshot)
                ancestors[column:] = [-1] * (len(ancestors) - column)
        self._rows = self._rows._replace(cursors=cursors, beliefs=beliefs)
        self._ancestors = torch.tensor(history, dtype=torch.long, device=cursors.device)

    def score(self, log_probs: Tensor) -> Scores:
        """Steer the language model's `log_probs` [rows, V], which may be unnormalized."""
        packed = self._prepare_step()

        def compute(log_probs: Tensor, *tensors: Tensor) -> Scores:
            return compute_scores(packed, Rows(*tensors), log_probs, self._has_guide_weights)

        if not log_probs.is_cpu or len(self) <= _CPU_CHUNK_ROWS:
            return Scores(
                *self._run(("score", self._has_guide_weights), compute, log_probs, *self._rows)
            )
        chunks = zip(*(x.split(_CPU_CHUNK_ROWS) for x in (log_probs, *self._rows)), strict=True)
        return Scores(*map(torch.cat, zip(*(compute(*chunk) for chunk in chunks), strict=True)))

    def predict_success(self) -> Tensor:
        """Return the guide's log p(constraint | prefix, v) for each row and token, [rows, V]."""
        packed = self._prepare_step()
        exponents = torch.ones_like(self._rows.urgencies)
        return compute_log_success(packed, predict_tokens(packed, self._rows), exponents)

    def advance(self, tokens: Tensor) -> None:
        """Append `tokens` [rows]. A row that is given a forbidden token is no longer live."""
        rows = self._rows
        if self._snapshots.maxlen:
            self._snapshots.append((rows.cursors, rows.beliefs))
            indices = torch.arange(len(self), device=tokens.device)
            self._ancestors = torch.cat([self._ancestors[:, 1:], indices[:, None]], 1)
        compute = partial(_compute_advance, self._get_packed(), self._hmm)
        cursors, beliefs = self._run(
            "advance", compute, tokens, rows.programs, rows.cursors, rows.beliefs
        )
        self._rows = rows._replace(cursors=cursors, beliefs=beliefs)
        self._max_position += 1

    def compute_state_keys(self, row_indices: Tensor, tokens: Tensor) -> Tensor:
        """Return what the look-ahead would know of each of `row_indices` after its token, [N, K].

        Texts with equal keys have the same parts of their constraint left to meet.
        """
        packed = self._get_packed()
        programs = self._rows.programs[row_indices]
        cursors = advance_cursors(packed, programs, self._rows.cursors[row_indices], tokens)
        slots = packed.get_state_columns(programs, cursors[:, STATE, None]).slots[:, 0]
        return torch.column_stack([slots, cursors[:, LAZY_STATE]])

    def _get_packed(self) -> PackedPrograms:
        assert self._packed is not None, "the batch has no rows"
        return self._packed

    def _prepare_step(self) -> PackedPrograms:
        packed = self._get_packed()
        packed.prepare_tables(self._max_position)
        return packed

    def _run(
        self, key: object, compute: Callable[..., Sequence[Tensor]], *inputs: Tensor
    ) -> Sequence[Tensor]:
        graph = (
            None if self._get_packed().has_lazy_parts else self._graphs.find(key, compute, *inputs)
        )
        # A graph overwrites its outputs at the next replay.
        return compute(*inputs) if graph is None else [x.clone() for x in graph(*inputs)]

    def _create_rows(self, specs: Sequence[RowSpec], programs: list[int]) -> Rows:
        hmm = self._hmm
        configs = [spec.steering for spec in specs]
        to_integers = partial(torch.tensor, dtype=torch.long, device=hmm.device)
        to_floats = partial(torch.tensor, dtype=hmm.dtype, device=hmm.device)
        return Rows(
            programs=to_integers(programs),
            budgets=to_integers([spec.budget for spec in specs]),
            guide_weights=to_floats([config.weight or 0 for config in configs]),
            lookahead_weights=to_floats([1 if c.weight is None else c.weight for c in configs]),
            urgencies=to_floats([config.urgency for config in configs]),
            cursors=torch.zeros(len(specs), CURSOR_WIDTH, dtype=torch.long, device=hmm.device),
            beliefs=self._read_prompts([spec.prompt for spec in specs]),
        )

    def _read_prompts(self, prompts: list[Sequence[int]]) -> Tensor:
        """Return the beliefs [prompts, H] about the state that emits each one's next token."""
        hmm = self._hmm
        known = [
            tuple(t for t in prompt[-PROMPT_TOKENS_READ:] if t < hmm.vocab_size)
            for prompt in prompts
        ]
        numbers = {prompt: index for index, prompt in enumerate(dict.fromkeys(known))}
        width = max(map(len, known), default=0)
        padded = [[-1] * (width - len(prompt)) + [*prompt] for prompt in numbers]
        beliefs = hmm.initial.expand(len(numbers), -1)
        for tokens in torch.tensor(padded, device=hmm.device).T if width else ():
            advanced = _advance_beliefs(self._get_packed(), hmm, beliefs, tokens.clamp(min=0))
            beliefs = advanced.where(tokens[:, None] >= 0, beliefs)
        return beliefs[
            torch.tensor([numbers[p] for p in known], dtype=torch.long, device=hmm.device)
        ]


def _advance_beliefs(packed: PackedPrograms, hmm: HMM, beliefs: Tensor, tokens: Tensor) -> Tensor:
    return hmm.advance_by_likelihoods(beliefs, packed.emissions.get_columns(tokens)).contiguous()


def _compute_advance(
    packed: PackedPrograms,
    hmm: HMM,
    tokens: Tensor,
    programs: Tensor,
    cursors: Tensor,
    beliefs: Tensor,
) -> tuple[Tensor, Tensor]:
    beliefs = _advance_beliefs(packed, hmm, beliefs, tokens.clamp(max=hmm.vocab_size - 1))
    return advance_cursors(packed, programs, cursors, tokens), beliefs
