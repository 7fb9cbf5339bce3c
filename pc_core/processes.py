"""One job shared among the processes that `accelerate launch` started.

Every exchange begins with a roll call on the CPU. A process that has failed answers it with its
error, and a dead one's connection is closed, so none is left waiting inside a GPU collective.
"""

import functools
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from pc_core.errors import InvalidArgument, UserError
from pc_core.launch import Place, place

_TO_MEET = timedelta(minutes=5)
# Long, because the others wait while the first clusters. Only a silent machine takes it all.
_TO_ANSWER = timedelta(hours=2)

type Tensors = dict[str, Tensor]


class ProcessFailure(UserError):
    """Another process of the job has failed, has gone, or never came."""


class Processes:
    """The processes of a job; this class is the job of one. All call each method in one order."""

    rank, size = 0, 1

    @property
    def first(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def share[Rows](self, rows: Rows) -> Rows:
        """Return this process's part of `rows`, which may be empty."""
        return rows

    def sum(self, tensors: Iterable[Tensor] = (), number: float = 0.0) -> float:
        """Add `tensors` up over the processes, in place, and return the sum of `number`."""
        return number

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with those of the first process."""

    def require_same(self, **things: Any) -> None:
        """Raise unless each of `things`, made of tensors and what JSON holds, is alike in all."""

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Call `work` in the first process alone, and give all its result, which JSON can hold."""
        return work()

    def tensors_of_first(self, work: Callable[[], Tensors]) -> Tensors:
        """As `on_first`, for named tensors on the CPU."""
        return work()

    def collect(self, content: bytes) -> list[bytes]:
        """Return the `content` of each process, in order."""
        return [content]


ALONE = Processes()


class _Several(Processes):
    def __init__(self, own: Place, group: Any) -> None:
        self.rank, self.size = own.rank, own.size
        self._group = group
        self._gpu_group: Any = None
        self._in_step = True

    def share[Rows](self, rows: Rows) -> Rows:
        return rows[self.rank :: self.size]  # type: ignore[index]

    def sum(self, tensors: Iterable[Tensor] = (), number: float = 0.0) -> float:
        total = torch.tensor([number], dtype=torch.float64)
        self._in_place([total, *tensors], dist.all_reduce)
        return float(total)

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        self._in_place(list(tensors), dist.broadcast, src=0)

    def require_same(self, **things: Any) -> None:
        for name, thing in things.items():
            found = self.collect(hashlib.sha256(json.dumps(thing, default=_hash).encode()).digest())
            if other := next((rank for rank, own in enumerate(found) if own != found[0]), 0):
                raise InvalidArgument(
                    f"processes 0 and {other} differ in their {name.replace('_', ' ')}; give "
                    "each the same, and they share the work out themselves"
                )

    def on_first(self, work: Callable[[], Any]) -> Any:
        return json.loads(self.collect(json.dumps(work()).encode() if self.first else b"")[0])

    def tensors_of_first(self, work: Callable[[], Tensors]) -> Tensors:
        content = safetensors.torch.save(work()) if self.first else b""
        return safetensors.torch.load(self.collect(content)[0])

    def collect(self, content: bytes) -> list[bytes]:
        return self._roll_call(content, failed=False)

    def report(self, error: Exception) -> None:
        """Tell the others of `error`, unless they have one of their own or cannot be reached."""
        if self._in_step:
            lines = str(error).strip().splitlines()[:1]
            kind = [] if isinstance(error, ValueError | OSError) else [type(error).__name__]
            with suppress(ProcessFailure):
                self._roll_call(": ".join(kind + lines).encode(errors="replace"), failed=True)

    def close(self) -> None:
        for group in {self._gpu_group, self._group} - {None}:
            dist.destroy_process_group(group)

    def _roll_call(self, content: bytes, failed: bool) -> list[bytes]:
        answers = torch.zeros(self.size, 2, dtype=torch.long)
        answers[self.rank] = torch.tensor([len(content), failed])
        with self._exchange():
            dist.all_reduce(answers, group=self._group)
            contents = [bytearray(length) for length in answers[:, 0].tolist()]
            contents[self.rank][:] = content
            for rank, each in enumerate(contents):
                if each:
                    dist.broadcast(torch.frombuffer(each, dtype=torch.uint8), rank, self._group)
        for rank in answers[:, 1].nonzero()[:, 0].tolist():
            self._in_step = False
            raise ProcessFailure(f"process {rank} failed: {contents[rank].decode()}")
        return [bytes(each) for each in contents]

    @torch.no_grad()
    def _in_place(self, tensors: list[Tensor], collective: Any, **options: int) -> None:
        packed = [tensor.detach().contiguous() for tensor in tensors]
        groups = [self._group if tensor.is_cpu else self._for_gpu(tensor) for tensor in tensors]
        self.collect(b"")
        with self._exchange():
            pairs = zip(packed, groups, strict=True)
            for work in [collective(t, group=g, async_op=True, **options) for t, g in pairs]:
                work.wait()
        for tensor, result in zip(tensors, packed, strict=True):
            if not tensor.is_contiguous():
                tensor.copy_(result)

    def _for_gpu(self, tensor: Tensor) -> Any:
        """NCCL needs a GPU for each process. Those that share one go through the CPU's group."""
        if self._gpu_group is None:
            gpus = self.collect(str(torch.cuda.get_device_properties(tensor.device).uuid).encode())
            direct = dist.is_nccl_available() and len(set(gpus)) == self.size
            with self._exchange():
                self._gpu_group = dist.new_group(backend="nccl") if direct else self._group
        return self._gpu_group

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self._in_step = False
        try:
            yield
        except RuntimeError as error:
            raise ProcessFailure("another process has stopped, or cannot be reached") from error
        self._in_step = True


def _hash(thing: Any) -> Any:
    if not isinstance(thing, Tensor):
        return str(thing)
    content = thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return thing.shape, str(thing.dtype), hashlib.sha256(content.data).hexdigest()


_present: ContextVar[Processes | None] = ContextVar("processes", default=None)
_jobs = itertools.count()


@contextmanager
def together(wanted: bool = True) -> Iterator[Processes]:
    """Do a job with all the launched processes, each of which must come here; or else alone.

    An error in any of them ends the job in all. A job inside another is part of that one.
    """
    if not wanted or (own := place()).size == 1:
        yield ALONE
    elif (outer := _present.get()) is not None:
        yield outer
    else:
        with _joined(own) as processes:
            token = _present.set(processes)
            try:
                yield processes
                processes.collect(b"")
            except Exception as error:
                processes.report(error)
                raise
            finally:
                _present.reset(token)


@contextmanager
def _joined(own: Place) -> Iterator[_Several]:
    """Leaves torch's default group as it was: a script may have one, or make one later."""
    borrowed, excepthook = dist.is_initialized(), sys.excepthook
    try:
        store = _store(own)
        store.set(f"here/{own.rank}", "")
        store.wait([f"here/{rank}" for rank in range(own.size)], _TO_MEET)
        if not borrowed:
            dist.init_process_group("gloo", store=store, rank=own.rank, world_size=own.size)
        processes = _Several(own, dist.new_group(backend="gloo", timeout=_TO_ANSWER))
    except RuntimeError as error:
        raise ProcessFailure(
            f"process {own.rank} could not meet all {own.size} processes; each must make this "
            f"call within {_TO_MEET.total_seconds():.0f} seconds, unless distributed=False"
        ) from error
    try:
        yield processes
    finally:
        processes.close()
        if not borrowed:
            dist.destroy_process_group()
            sys.excepthook = excepthook  # torch wraps it anew for each default group


def _store(own: Place) -> "dist.Store":
    """Return keys of this job's own: the launcher's store outlives jobs, and restarts too."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"pcsteer/{restarts}/{next(_jobs)}", _launch_store(own))


@functools.cache
def _launch_store(own: Place) -> "dist.Store":
    store: dist.Store = next(dist.rendezvous("env://", own.rank, own.size, timeout=_TO_MEET))[0]
    return store
