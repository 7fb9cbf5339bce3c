"""Decoding candidates and reranking them. Each set's result is cached in a file."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import gelato
from eval.commongen.sets import ConceptSet
from gelato import Constraint, Contains, Result, Sentences
from gelato.constraints import All
from gelato.integrations.transformers.lora import Adapter
from pc_core.files import digest, read_json, write_json

_BATCH_SIZE = 16


def create_constraint(concepts: list[str]) -> Constraint:
    return All.of(*(Contains(concept, inflect=True) for concept in concepts), Sentences(1))


@dataclass(frozen=True)
class System:
    """One configuration that generates the sentences.

    Attributes:
        model: an adapter's directory or bundled name.
        guide: as for `gelato.load`.
        constrained: False only asks for a sentence; a supervised model still reads the keywords.
    """

    model: str
    guide: str | None
    beam_count: int
    device: str | None
    dtype: str
    constrained: bool = True

    @cached_property
    def lm(self) -> gelato.SteeredModel:
        return gelato.load(self.model, guide=self.guide, device=self.device, dtype=self.dtype)

    def decode_candidates(self, sets: list[ConceptSet], output_directory: Path) -> list[Path]:
        """Return the file of each set's candidates, after computing the missing files."""
        jobs = [self._create_job(entry.concepts) for entry in sets]
        directory = output_directory / "decoded" / self._cache_key
        paths = [directory / f"{digest(repr(job))}.json" for job in jobs]

        def search_batch(batch: list[tuple[Constraint, str]]) -> list[dict[str, Any]]:
            constraints, prompts = zip(*batch, strict=True)
            weight = None if self.constrained else 0
            batch_results = self.lm.generate(
                constraints, prompts, None, num_beams=self.beam_count, weight=weight, rerank=False
            )
            return [{"candidates": list(map(asdict, results))} for results in batch_results]

        _compute_missing_files("decoding", dict(zip(paths, jobs, strict=True)), search_batch)
        return paths

    def predict_outputs(self, sets: list[ConceptSet], output_directory: Path) -> list[str]:
        """Return each set's best candidate after reranking."""
        sources = self.decode_candidates(sets, output_directory)
        paths = [
            output_directory / "reranked" / self._cache_key / source.name for source in sources
        ]

        def rerank_batch(batch: list[Path]) -> list[dict[str, Any]]:
            candidate_lists = (
                [Result(**x) for x in read_json(path)["candidates"]] for path in batch
            )
            return [
                {"output": self.lm.rerank(candidates)[0].text.strip()}
                for candidates in candidate_lists
            ]

        _compute_missing_files("reranking", dict(zip(paths, sources, strict=True)), rerank_batch)
        return [read_json(path)["output"] for path in paths]

    def _create_job(self, concepts: list[str]) -> tuple[Constraint, str]:
        constraint = create_constraint(concepts)
        if self.constrained:
            return constraint, ""
        return Sentences(1), self.lm.full_prompt(constraint)

    @cached_property
    def _cache_key(self) -> str:
        """Includes the models' training metadata, so that retraining invalidates the cache."""
        adapter = Adapter.find(self.model)
        assert adapter is not None
        guide = self.lm.guide
        provenance = adapter.metadata, adapter.defaults, guide.metadata.get("run"), guide.states
        return digest([provenance, self.beam_count, self.dtype, self.constrained])


def _compute_missing_files(
    name: str, jobs: dict[Path, Any], compute_batch: Callable[[list[Any]], list[dict[str, Any]]]
) -> None:
    missing = [path for path in jobs if not path.exists()]
    done_count = len(jobs) - len(missing)
    with tqdm(
        desc=name, total=len(jobs), initial=done_count, unit="set", disable=not missing
    ) as progress_bar:
        for start in range(0, len(missing), _BATCH_SIZE):
            batch = missing[start : start + _BATCH_SIZE]
            for path, content in zip(
                batch, compute_batch([jobs[path] for path in batch]), strict=True
            ):
                write_json(path, content)
            progress_bar.update(len(batch))
