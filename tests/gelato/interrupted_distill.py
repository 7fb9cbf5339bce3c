"""Runs `distill` in child processes that are killed during successive writes, until one finishes.

Usage: `python -m tests.gelato.interrupted_distill MODEL OUTPUT_DIRECTORY OPTIONS_JSON`

Prints one line per attempt: "sampled" for each shard that it sampled, then the number of states of
the saved guide, or False if there is none yet.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from transformers import GPT2LMHeadModel  # noqa: F401  (imported once, not by each child)

from gelato import distill
from gelato.distillation import corpus, training
from pc_core import HMM


def distill_until_killed(model, output_directory, options, write_count):
    write_indices = itertools.count()
    sample_model = corpus.sample_model

    def kill_after_last_write(_):
        if next(write_indices) == write_count:
            os.kill(os.getpid(), signal.SIGKILL)

    def log_and_sample(*args):
        print("sampled", end=" ", flush=True)
        return sample_model(*args)

    os.fsync = kill_after_last_write
    corpus.sample_model = log_and_sample
    training._CHECKPOINT_INTERVAL_FACTOR = 0
    distill(model, output_directory, **options)


def main(model, output_directory, options):
    # An epoch ends with three writes that must all succeed.
    for write_count in itertools.islice(itertools.cycle([1, 1, 2, 3]), 100):
        if not (child_pid := os.fork()):
            distill_until_killed(model, output_directory, json.loads(options), write_count)
            os._exit(0)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        has_guide = (Path(output_directory) / "config.json").exists()
        print(has_guide and HMM.load(output_directory).states, flush=True)
        if exit_code != -signal.SIGKILL:
            sys.exit(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
