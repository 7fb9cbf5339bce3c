"""This process's place among those that a launcher started, as the environment tells it."""

import os
from typing import NamedTuple

# `accelerate launch` starts its processes through torchrun, or through an MPI's `mpirun`.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


class Place(NamedTuple):
    """Process number `rank` of `size` in all, and number `local_rank` on its own machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


def place() -> Place:
    for rank, size, local_rank in _VARIABLES:
        if rank in os.environ and size in os.environ:
            return Place(*(int(os.environ.get(name, 0)) for name in (rank, size, local_rank)))
    return Place()


def is_first_process() -> bool:
    """Return whether this is the process that prints and writes; true without a launcher."""
    return place().rank == 0
