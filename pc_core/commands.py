"""What the `gelato` and `tiramisu` commands share: common options, and how they report."""

import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Option

from pc_core.errors import UserError

Guide = Annotated[str | None, Option(help="A directory, a hub id, or 'none'.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... By default CUDA if there is one.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.")]

GuideFolder = Annotated[Path, Option("--output", "-o", help="The directory for the guide.")]
Epochs = Annotated[int, Option(help="The maximum number of EM epochs.")]
DistillSeed = Annotated[int, Option(help="For sampling and clustering.")]


def make_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def run(app: typer.Typer, name: str, user_error: type[Exception] = UserError) -> NoReturn:
    """Run the command line and exit.

    A warning, an `OSError` or a `user_error` is printed in one line. Any other exception is a bug,
    and is printed with its traceback.
    """
    sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # These log each retry, and each error before they raise it.
    for library in "HF_HUB", "TRANSFORMERS", "DIFFUSERS":
        os.environ.setdefault(f"{library}_VERBOSITY", "critical")
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        sys.exit(f"error: {error.format_message()}")
    except (user_error, OSError) as error:
        sys.exit(f"error: {error}")
    except Exception:
        traceback.print_exc()
        sys.exit(f"internal error: this is a bug in {name}; please report it with the traceback")
