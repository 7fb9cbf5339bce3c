"""A fake GPU: tensors that say they are meta tensors, and compute on the CPU.

As on a real one, they do not mix with the CPU's, nor become arrays. Unlike meta tensors they have
values, so whole commands run on them.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

aten = torch.ops.aten
DEVICE = torch.device("meta")
# A GPU takes indices from the CPU too.
INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
# These return a value, or a shape, that depends on the data.
SYNCHRONIZING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.item,
    aten.masked_select,
    aten.nonzero,
}


class FakeCudaTensor(torch.Tensor):
    round_trips = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    @torch.inference_mode(False)  # or a view could not share its base's version
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.host_values = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host_values.data_ptr()

    def __repr__(self):
        return f"FakeCudaTensor({self.host_values})"

    def __format__(self, spec):
        return format(self.host_values, spec)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_on_device = any(isinstance(x, FakeCudaTensor) for x in tensors)
    checked = [args[0], *args[2:3]] if func.overloadpacket in INDEXING else tensors
    host_tensors = [
        x
        for x in checked
        if isinstance(x, torch.Tensor) and not isinstance(x, FakeCudaTensor) and x.ndim
    ]
    if is_on_device and host_tensors and func.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{func} was given tensors on two devices")
    options = dict(kwargs)
    if options.get("device") is not None:
        is_on_device, options["device"] = options["device"] == DEVICE, torch.device("cpu")
    is_download = not is_on_device and any(isinstance(x, FakeCudaTensor) for x in tensors)
    has_mask = func.overloadpacket is aten.index and any(x.dtype == torch.bool for x in tensors[1:])
    synchronizes = has_mask or func.overloadpacket in SYNCHRONIZING
    FakeCudaTensor.round_trips += is_download or (is_on_device and synchronizes)
    host_args, options = tree_map_only(
        FakeCudaTensor, lambda tensor: tensor.host_values, (args, options)
    )
    result = func(*host_args, **options)
    if not is_on_device or (
        func.overloadpacket is aten.copy_ and not isinstance(args[0], FakeCudaTensor)
    ):
        return result
    return return_and_correct_aliasing(
        func, args, kwargs, tree_map_only(torch.Tensor, FakeCudaTensor, result)
    )


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.to, aten.type_as, aten.contiguous, aten.reshape):
            with self:  # in inference mode these arrive whole
                return func.decompose(*args, **kwargs or {})
        return dispatch(func, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """torch skips the data when it makes a meta tensor."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            if not isinstance(args[0], torch.Tensor):
                return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        elif func is torch.Tensor.new_tensor and isinstance(args[0], FakeCudaTensor):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        elif func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(
            args[0], FakeCudaTensor
        ):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x) if isinstance(x, list) and x else x for x in index)
            values = [
                torch.tensor(x, dtype=args[0].dtype) if isinstance(x, int | float) else x
                for x in args[2:]
            ]
            return func(args[0], index, *values)
        return func(*args, **kwargs)


def patch_loader(owner):
    """Libraries build a model on the true meta device before they load its weights."""
    load = owner.from_pretrained.__func__

    def load_on_host(*args, **kwargs):
        with _disable_current_modes():
            return load(*args, **kwargs)

    return mock.patch.object(owner, "from_pretrained", classmethod(load_on_host))


@contextmanager
def use_fake_cuda():
    with ExitStack() as stack:
        for context in (
            mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
            patch_loader(PreTrainedModel),
            patch_loader(pytest.importorskip("diffusers").ModelMixin),
            Factories(),
            Constructors(),
        ):
            stack.enter_context(context)
        random = stack.enter_context(mock.patch("pc_core.random.torch", wraps=torch))
        random.Generator = lambda _: torch.Generator()
        yield
