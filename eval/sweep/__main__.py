"""Prints the tables in docs/scaling.md, as Markdown."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from eval.sweep import images, rows, text
from eval.sweep.cases import Case
from eval.tables import format_header, format_row

_HEADER = ["Sizes", "Small", "Usual", "Large", "Large / usual"]


def main() -> None:
    case_factories: dict[str, Callable[[Path], list[Case]]] = {
        "decoding": text.create_decoding_cases,
        "features": text.create_feature_cases,
        "commands": text.create_command_cases,
        "sets": lambda directory: text.create_input_file_cases(directory, arguments.sets),
        "images": images.images,
        "rows": lambda _: rows.rows(),
    }
    parser = argparse.ArgumentParser(prog="python -m eval.sweep", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=case_factories, default=list(case_factories))
    parser.add_argument("--sets", type=int, default=1000, help="the longest file of keyword sets")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.only:
            print("\n" + format_header([name, *_HEADER]))
            for case in case_factories[name](Path(directory)):
                print(format_row(case.measure_row()), flush=True)


if __name__ == "__main__":
    main()
