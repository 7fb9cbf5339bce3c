"""Compiles every Triton kernel ahead of time for Hopper GPUs, which needs no GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

TILE = {"K": 32, "WIDTH": 32, "ROWS": 64, "PART": 32}
POINTER_TYPES = {
    "*i64": "rows offsets blocks classes choices codes leaf_starts leaves child_starts children "
    "parents owners",
    "*fp32": "out table by_token beliefs weighted scales totals",
    "*bf16": "products flows left right",
    "i32": "N R B first",
    "fp32": "floor weight",
}


def compile_kernels():
    """Return the size of each kernel's machine code."""
    import triton
    from triton.backends.compiler import GPUTarget

    from gelato.guidance import dense_kernel
    from pc_core.kernels import cells, sparse

    types = {name: kind for kind, names in POINTER_TYPES.items() for name in names.split()}
    count_tile = {"M": 32, "K": 32, "TABLE": False, "DOWN": 32, "ACROSS": 32, "ROWS": 64}
    kernels = [
        (sparse._sum_rows, "*fp32", {"ENTRIES": 16, "COLUMNS": 128}),
        (
            dense_kernel._compute_sums_kernel,
            "*fp32",
            {"H": 4096, "TOKENS": 128, "ROWS": 16, "STATES": 32},
        ),
        (cells.up, "*bf16", TILE),
        (cells.down, "*bf16", TILE),
        (cells.count, "*bf16", count_tile),
    ]
    sizes = []
    for kernel, value_type, constants in kernels:
        known = types | {"sums": value_type, "weights": value_type}
        known |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(
            kernel, {x: known[x] for x in kernel.arg_names}, constants
        )
        sizes.append(len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))
    return sizes


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_every_kernel_compiles_for_sm_90(tmp_path):
    # The other tests run kernels in the interpreter, which is chosen when they are defined.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", __name__]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [int(size) > 1000 for size in process.stdout.split()] == [True] * 5


if __name__ == "__main__":
    print(*compile_kernels())
