"""CommonGen's concept sets, and files of predictions for them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gelato.inputs import read_json_lines, read_lines
from pc_core.files import write_atomically

TUNING_SET_COUNT = 200
_HUB_DATASET = "allenai/common_gen"
_HUB_SPLITS = {"train": "train", "dev": "validation", "test": "test"}


class ConceptSet(NamedTuple):
    concepts: list[str]
    references: list[str]


def load_sets(split: str, directory: Path | None) -> list[ConceptSet]:
    """Read `directory/SPLIT.jsonl`, or else the hub's copy. Test sets have no references."""
    if directory is not None:
        rows = _read_rows(directory / f"{split}.jsonl")
        return [ConceptSet(row["concepts"], row.get("references") or []) for _, row in rows]
    from datasets import load_dataset

    sets: dict[int, ConceptSet] = {}
    for row in load_dataset(_HUB_DATASET, split=_HUB_SPLITS[split]):
        entry = sets.setdefault(row["concept_set_idx"], ConceptSet(row["concepts"], []))
        entry.references.extend([row["target"]] if row["target"] else [])
    # The hub's training split has a few of the dev sets.
    held_out = (
        {_get_set_key(s.concepts) for s in load_sets("dev", None)} if split == "train" else set()
    )
    return [entry for entry in sets.values() if _get_set_key(entry.concepts) not in held_out]


def write_predictions(path: Path, sets: list[ConceptSet], outputs: list[str]) -> None:
    rows = ({"concepts": s.concepts, "output": text} for s, text in zip(sets, outputs, strict=True))
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def read_predictions(path: Path, sets: list[ConceptSet]) -> list[str]:
    """Return each set's output.

    A `.txt` file has one a line, in order. JSON lines are matched to sets by their concepts.
    """
    if path.suffix.lower() == ".txt":
        outputs = [line for _, line in read_lines(path)]
        if len(outputs) != len(sets):
            raise ValueError(f"{path} has {len(outputs)} sentences for {len(sets)} sets")
    else:
        outputs = _match_predictions(path, sets)
    # spaCy would make tokens of other whitespace.
    return [" ".join(output.split()) for output in outputs]


def _match_predictions(path: Path, sets: list[ConceptSet]) -> list[str]:
    outputs: dict[frozenset[str], list[str]] = defaultdict(list)
    known_keys = {_get_set_key(entry.concepts) for entry in sets}
    for line_number, row in _read_rows(path):
        if not isinstance(row.get("output"), str):
            raise ValueError(f'{path}, line {line_number}: expected a string under "output"')
        key = _get_set_key(row["concepts"])
        if key not in known_keys:
            raise ValueError(f"{path}, line {line_number}: no set has the concepts {sorted(key)}")
        outputs[key].append(row["output"])
    matched = []
    for entry in sets:
        if not outputs[_get_set_key(entry.concepts)]:
            raise ValueError(f"{path} has no output for the concepts {entry.concepts}")
        matched.append(outputs[_get_set_key(entry.concepts)].pop(0))
    if duplicates := [sorted(key) for key, unmatched in outputs.items() if unmatched]:
        raise ValueError(f"{path} has more than one output for the concepts {duplicates[0]}")
    return matched


def _get_set_key(concepts: list[str]) -> frozenset[str]:
    return frozenset(concept.strip().lower() for concept in concepts)


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line_number, row in read_json_lines(path):
        concepts = row.get("concepts") if isinstance(row, dict) else None
        if not (isinstance(concepts, list) and all(isinstance(c, str) for c in concepts)):
            raise ValueError(
                f'{path}, line {line_number}: expected a list of strings under "concepts"'
            )
        yield line_number, row
