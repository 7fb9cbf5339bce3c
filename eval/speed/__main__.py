"""Prints the figures in docs/speed.md, as Markdown."""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import torch

from eval.speed import circuits, cirkit_peer, ctrlg_peer, decoding, pyjuice_peer, stand_in
from eval.speed.batch import measure_batch
from eval.speed.engine import measure_engine
from eval.speed.figures import PLAIN, Figure, format_figure, format_figure_header
from eval.speed.lookahead import measure_compiling, measure_lookahead
from eval.speed.pyjuice_decoder import PyJuiceLookahead
from eval.speed.steering import Peer
from eval.speed.training import measure_em
from eval.speed.workload import BEAM_COUNT, ModelSpec
from pc_core.devices import choose_device

# The benchmarks in the order in which they run, each with the name of its baseline.
_BASELINES = {
    **dict.fromkeys(("engine", "overhead", "many", "command", "memory"), PLAIN),
    **dict.fromkeys(("batch", "lookahead"), "Peer"),
    **dict.fromkeys(("compile", "em"), "Ctrl-G"),
    **dict.fromkeys(("circuits", "circuit-memory", "circuit-others"), "cirkit"),
    "epochs": "PyJuice",
}
_SKIPPED_ON_CPU = "batch", "epochs"
_SKIPPED_ON_CUDA = "engine", "many", "command", "memory", "compile", "circuit-memory"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m eval.speed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=_BASELINES)
    add("--device", help="by default CUDA if there is one")
    add("--repeats", type=int, default=3, help="the runs of which a text figure is the median")
    add(
        "--peers",
        nargs="*",
        choices=("ctrlg", "pyjuice"),
        default=("ctrlg", "pyjuice"),
        help="for lookahead, compile and em; by default all that are on the Python path",
    )
    add("--states", type=int, nargs="+", default=[4096], help="for lookahead and batch")
    add("--rows", type=int, nargs="+", help="for lookahead; by default 16, and 128 too on CUDA")
    add("--batch-rows", type=int, default=256, help="for batch")
    add("--long-text-beams", type=int, default=1, help="for engine's 180 to 240 words; 1 samples")
    add("--latents", type=int, nargs="+", default=circuits.LATENTS)
    add("--stand-in", action="store_true", help="a random GPT-2, as on CUDA")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {arguments.repeats}")
    return arguments


def print_report(arguments: argparse.Namespace, spec: ModelSpec, device: torch.device) -> None:
    is_cuda = device.type == "cuda"
    repeats = arguments.repeats
    row_counts = arguments.rows or ([BEAM_COUNT, 128] if is_cuda else [BEAM_COUNT])
    peers: dict[str, type[Peer]] = {}
    if runs_ctrlg := "ctrlg" in arguments.peers and ctrlg_peer.AVAILABLE:
        peers["Ctrl-G"] = ctrlg_peer.CtrlGLookahead
    if "pyjuice" in arguments.peers and pyjuice_peer.AVAILABLE and is_cuda:
        peers["PyJuice"] = PyJuiceLookahead
    benchmarks: dict[str, Callable[[], Iterable[Figure]]] = {
        "engine": lambda: measure_engine(spec, device, repeats, arguments.long_text_beams),
        "overhead": lambda: decoding.measure_overhead(spec, device, repeats),
        "many": lambda: decoding.measure_large_constraints(spec, device, repeats),
        "command": lambda: decoding.measure_command(spec, device, repeats),
        "memory": lambda: decoding.measure_memory(spec, device),
        "batch": lambda: chain.from_iterable(
            measure_batch(spec, device, state_count, arguments.batch_rows, repeats)
            for state_count in arguments.states
        ),
        "lookahead": lambda: chain.from_iterable(
            measure_lookahead(spec, device, state_count, row_counts, peers, repeats)
            for state_count in arguments.states
        ),
        "compile": lambda: measure_compiling(spec, runs_ctrlg),
        "em": lambda: measure_em(device, runs_ctrlg),
        "circuits": lambda: circuits.tensorised(device, arguments.latents),
        "circuit-memory": lambda: circuits.memory(device, arguments.latents),
        "circuit-others": lambda: circuits.others(device),
        "epochs": lambda: circuits.epochs(device, arguments.latents),
    }
    skipped = _SKIPPED_ON_CUDA if is_cuda else _SKIPPED_ON_CPU
    selected = arguments.only or set(_BASELINES).difference(skipped)
    previous_baseline = None
    for name in filter(selected.__contains__, _BASELINES):
        for figure in benchmarks[name]():
            baseline = figure.baseline or _BASELINES[name]
            if baseline != previous_baseline:
                print("\n" + format_figure_header(baseline))
            previous_baseline = baseline
            print(format_figure(figure, baseline), flush=True)


def main() -> None:
    arguments = parse_arguments()
    device = choose_device(arguments.device)
    is_cuda = device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if is_cuda else device
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads")
    for name, module in ("Ctrl-G", ctrlg_peer), ("cirkit", cirkit_peer), ("PyJuice", pyjuice_peer):
        if not module.AVAILABLE:
            print(f"{name} is not on the Python path, so it is not run.")
    with tempfile.TemporaryDirectory() as directory:
        uses_stand_in = is_cuda or arguments.stand_in
        spec = stand_in.save_model(Path(directory)) if uses_stand_in else ModelSpec()
        print_report(arguments, spec, device)


if __name__ == "__main__":
    main()
