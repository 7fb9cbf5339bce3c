"""Compiles constraints, caches the results, and picks the automaton for a budget."""

from contextlib import suppress
from threading import Lock
from types import MappingProxyType

from cachetools import LRUCache

from gelato.compiler.builder import SharedAutomata
from gelato.compiler.compiled import CompiledConstraint, Variant, VariantKey
from gelato.compiler.distances import UNREACHABLE_DISTANCE
from gelato.compiler.lazy.product import LazyProduct
from gelato.compiler.planner import Mode, Planner, abbreviate
from gelato.compiler.token_automaton import TokenAutomaton
from gelato.constraints import Constraint, Contains, Format, Infill, Words
from gelato.constraints.keywords import WORD_KINDS
from gelato.constraints.traversal import iterate_leaves, list_conjuncts
from gelato.errors import TooLarge, Unsatisfiable
from gelato.limits import MAX_NEW_TOKENS, refuse_deep_nesting
from gelato.tokenization.characters import LETTER, UNSPACED, get_kind
from gelato.tokenization.vocabulary import Vocabulary

CACHE_BYTES = 128 * 2**20
# The Python objects of one cache entry, which outweigh the arrays of a small automaton.
_ENTRY_BYTES = 2**16
# With this many more tokens than words, a model that cannot stop would have to pad its text.
SPARE_TOKENS = 8


class Compiler:
    """Compiles constraints for one vocabulary. Threads may share it.

    Args:
        hidden_state_count: the guide's, which decides how large a look-ahead is affordable.
        cache_bytes: the memory for automata, of which the least recently used are dropped.
    """

    def __init__(
        self, vocabulary: Vocabulary, hidden_state_count: int = 1, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self.vocabulary = vocabulary
        self._hidden_state_count = hidden_state_count
        self._shared = SharedAutomata(vocabulary)
        self._lock = Lock()
        self._cache: LRUCache[tuple[Constraint, VariantKey], Variant] = LRUCache(
            cache_bytes, getsizeof=lambda variant: variant.automaton.nbytes + _ENTRY_BYTES
        )

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def compile_constraint(self, constraint: Constraint) -> CompiledConstraint:
        """Return `constraint` with the automata that generation uses at an ample budget.

        Raises:
            Unsatisfiable: if no text meets it.
            TooLarge: if it is past the limits.
        """
        variants = dict(self._find_variant(constraint, prompt, False) for prompt in (LETTER, ""))
        min_tokens = min(variant.min_tokens for variant in variants.values())
        return CompiledConstraint(
            constraint.source, min_tokens, self.vocabulary, MappingProxyType(variants)
        )

    def find_min_tokens(
        self, constraint: Constraint, prompt: str = "", literal: bool = False
    ) -> int:
        """Return the tokens of the shortest text that is written at an ample budget.

        The arguments and errors are those of `select_automaton`.
        """
        return self._find_variant(constraint, prompt, literal)[1].min_tokens

    def select_automaton(
        self, constraint: Constraint, budget: int, prompt: str = "", literal: bool = False
    ) -> TokenAutomaton:
        """Return an automaton that accepts some of the texts that meet `constraint`, and no others.

        It keeps to natural texts where one fits the budget, and otherwise allows any spelling.

        Args:
            budget: the most tokens of a text.
            prompt: the text before; only its last character matters.
            literal: allow any spelling from the start, and let nothing count as an end token.

        Raises:
            Unsatisfiable: if no text of at most `budget` tokens meets the constraint.
            TooLarge: if the automaton is past the limits, or is lazy and no text was found.
        """
        return self._find_variant(constraint, prompt, literal, budget)[1].automaton

    def get_variant(self, constraint: Constraint, key: VariantKey) -> Variant:
        """Return one automaton of `constraint`, from the cache if it is there."""
        match constraint:
            case CompiledConstraint(vocabulary=self.vocabulary, variants=variants) if (
                key in variants
            ):
                return variants[key]
        with self._lock:
            variant = self._cache.get((constraint.source, key))
        if variant is None:
            variant = self._build_variant(constraint.source, key)
            # One that is larger than the whole cache is not kept.
            with self._lock, suppress(ValueError):
                self._cache[constraint.source, key] = variant
        return variant

    def _make_planner(self, constraint: Constraint, key: VariantKey) -> Planner:
        return Planner(
            constraint, self._shared, key.prompt_kind, key.mode, self._hidden_state_count
        )

    def _build_variant(self, constraint: Constraint, key: VariantKey) -> Variant:
        automaton = self._make_planner(constraint, key).build_automaton(key.exact_length)
        if not automaton.is_lazy:
            return Variant(automaton, automaton.start_distance, automaton.start_distance)
        product = LazyProduct(automaton)
        return Variant(automaton, product.compute_start_distance(), product.get_lower_bound())

    def _find_variant(
        self, constraint: Constraint, prompt: str, literal: bool, budget: int | None = None
    ) -> tuple[VariantKey, Variant]:
        """Return the most natural variant that fits `budget`; None is the largest budget."""
        source = constraint.source
        exact_length = None if self.vocabulary.end_tokens else budget
        limit = MAX_NEW_TOKENS if budget is None else budget
        variant = None
        with refuse_deep_nesting("the constraint"):
            prompt_kind = _get_prompt_kind(source, prompt)
            for mode in [Mode.LITERAL] if literal else _list_modes(source, limit):
                key = VariantKey(mode, prompt_kind, exact_length)
                try:
                    variant = self.get_variant(constraint, key)
                except TooLarge:
                    # A natural automaton may already have shown that the budget is too small.
                    if variant is None or variant.lower_bound == UNREACHABLE_DISTANCE:
                        if variant is not None:
                            self._make_planner(source, key).check_contradictions()
                        raise
                if variant.min_tokens <= limit:
                    return key, variant
            assert variant is not None
            raise self._explain_refusal(source, key, variant, limit)

    def _explain_refusal(
        self, constraint: Constraint, key: VariantKey, variant: Variant, budget: int
    ) -> Exception:
        name = abbreviate(constraint)
        if key.exact_length is not None:
            variant = self.get_variant(constraint, key._replace(exact_length=None))
        if budget < variant.lower_bound < UNREACHABLE_DISTANCE:
            needed = variant.lower_bound
            message = f"{name} needs at least {needed} tokens, and max_new_tokens is {budget}"
            return Unsatisfiable(message, needed)
        if variant.min_tokens <= budget:
            return Unsatisfiable(
                f"the model has no end token, and no text of exactly {budget} tokens meets {name}"
            )
        # The search for the contradicting parts only improves the message.
        with suppress(TooLarge):
            self._make_planner(constraint, key).check_contradictions()
        if variant.lower_bound == UNREACHABLE_DISTANCE:
            return Unsatisfiable(f"no text that this model can write meets {name}")
        return TooLarge(
            f"{name} is past the limit for an exact search, and no text of at most {budget} tokens "
            "was found for it; raise max_new_tokens, or drop a part"
        )


def _get_prompt_kind(constraint: Constraint, prompt: str) -> str:
    if not prompt or (kind := get_kind(prompt[-1])) not in (*WORD_KINDS, UNSPACED):
        return ""
    has_keyword = any(isinstance(leaf, Contains) for leaf in iterate_leaves(constraint))
    return (UNSPACED if kind == UNSPACED else LETTER) if has_keyword else ""


def _list_modes(constraint: Constraint, budget: int) -> list[Mode]:
    """Return the modes to try, the most natural first."""
    limits = [part.high for part in list_conjuncts(constraint) if isinstance(part, Words)]
    has_spare_tokens = bool(limits) and min(limits) + SPARE_TOKENS <= budget
    if has_spare_tokens and not any(
        isinstance(x, Format | Infill) for x in iterate_leaves(constraint)
    ):
        return [Mode.FIRST_SENTENCE, Mode.FIRST_MATCH, Mode.EXACT]
    return [Mode.NATURAL, Mode.EXACT]
