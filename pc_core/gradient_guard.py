"""Makes backpropagation raise at results whose gradient is not implemented.

A detached result would silently drop its term from the gradient of a larger loss. Here it is tied
to its sources by a guard: a scalar zero whose backward raises.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def guard_gradient(result: Tensor, description: str, inputs: Any, parameters: Any = ()) -> Tensor:
    """Return `result`, such that differentiating it for `inputs` or `parameters` raises.

    Args:
        description: completes "the gradient of ... is not implemented".
        inputs: tensors, possibly nested in lists, tuples and mappings.
        parameters: the same. They do not make the result require grad; see `GuardedTensor`.
    """
    if not torch.is_grad_enabled():
        return result
    tensors = list(_find_tensors(inputs))
    tracked = [t for t in tensors if t.requires_grad or unpack_dual(t).tangent is not None]
    sources = tracked + _collect_guards(tensors)
    sources += [parameter for parameter in _find_tensors(parameters) if parameter.requires_grad]
    if not sources:
        return result
    guard = _Guard.apply(description, *sources)
    return result + guard if tracked else _propagate_guard(result, guard)


def require_no_gradient(value: Any, name: str) -> None:
    """Raise if the tensor `value`, which is about to be copied, expects a gradient."""
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but the model copies it and no gradient would reach it; "
            "pass it with `.detach()`"
        )


def unwrap_tensor(tensor: Tensor) -> Tensor:
    """Return a `GuardedTensor` as a plain tensor that shares its memory."""
    return tensor.as_subclass(Tensor) if isinstance(tensor, GuardedTensor) else tensor


class GuardedTensor(Tensor):
    """A constant that was computed from trainable parameters.

    It does not require grad, so `numpy()` and in-place changes work. Operations pass its guard on,
    and add it to the graph once they involve a tensor that requires grad.
    """

    guard: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func is Tensor.detach:
                return result.as_subclass(cls)  # `nn.Parameter` requires the same type
            guards = _collect_guards([args, kwargs]) if torch.is_grad_enabled() else []
            if not guards or func in (torch.detach, _GET_DATA):
                return result
            guard = sum(guards[1:], guards[0])
            target = args[0] if args else None
            is_in_place = func is Tensor.__setitem__ or result is target
            if is_in_place and isinstance(target, Tensor) and target.grad_fn is not None:
                target.add_(guard)
                return result
            return _propagate_guard(result, guard)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unwrap_tensor(self))

    def __format__(self, specification: str) -> str:
        return format(unwrap_tensor(self), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(unwrap_tensor(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwrap_tensor(self).__reduce_ex__(protocol)


_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: str, *sources: Tensor) -> Tensor:
        ctx.description = description
        return torch.zeros((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"the gradient of {ctx.description} is not implemented; use `.detach()` to treat it "
            "as a constant"
        )


def _propagate_guard(result: Any, guard: Tensor) -> Any:
    if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
        return type(result)([_propagate_guard(item, guard) for item in result])
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return result
    if result.requires_grad:
        return result if result.is_leaf else result + guard
    if type(result) not in (Tensor, GuardedTensor):
        return result + guard  # another subclass cannot become a `GuardedTensor`
    guarded: Any = (
        result if isinstance(result, GuardedTensor) else result.as_subclass(GuardedTensor)
    )
    guarded.guard = guard
    return guarded


def _collect_guards(value: Any) -> list[Tensor]:
    """Return the distinct guards in `value` that are not yet part of a graph."""
    guards = {
        id(tensor.guard): tensor.guard
        for tensor in _find_tensors(value)
        if isinstance(tensor, GuardedTensor) and tensor.guard is not None
        if not tensor.requires_grad
    }
    return list(guards.values())


def _find_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _find_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_tensors(item)
