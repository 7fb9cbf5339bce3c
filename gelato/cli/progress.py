"""The progress bars of the libraries that the subcommands use."""

import sys

from pc_core.launch import is_first_process


def configure_progress_bars() -> None:
    """Disable transformers' progress bars, except on the terminal of the first process."""
    from transformers.utils import logging

    if not sys.stderr.isatty() or not is_first_process():
        logging.disable_progress_bar()
