"""Starts real processes that meet on 127.0.0.1."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Only a hang takes this long.
PATIENCE = 240


def _environment():
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "HF_HUB_OFFLINE": "1",
    }


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextlib.contextmanager
def _running(arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _finished(arguments):
    with _running(arguments, env=_environment()) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    return out, err


def alone(module, *arguments):
    return _finished(["-m", module, *arguments])[0]


def launch(module, *arguments):
    """Run `accelerate launch` with two processes, and return what they printed."""
    words = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    words += ["--main_process_ip", "127.0.0.1", "--main_process_port", _free_port()]
    return _finished([*words, "-m", module, *arguments])


@contextlib.contextmanager
def machines(module, *arguments, folders):
    """Start a process in each of `folders`, with no launcher that would end them together."""
    shared = _environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}
    shared |= {"WORLD_SIZE": str(len(folders)), "LOCAL_RANK": "0"}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                _running(["-m", module, *arguments], env=shared | {"RANK": str(rank)}, cwd=folder)
            )
            for rank, folder in enumerate(folders)
        ]


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
