"""Find the convolutions that a model pools and rectifies, and run those three steps as one.

The model's own code runs unchanged, whatever it looks like. A fused `nn.Conv2d` computes nothing
when it is called, and returns a `_Deferred` tensor that traces what is done to it. Once that has
been both a ReLU and 2x2 max-pooling, the extension computes the result. If anything else is done
to it, PyTorch computes the steps so far, as it would have done anyway.

Which layers are fused never depends on a timing, since a run would then not repeat bit for bit.
"""

import weakref
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from potluck.training.devices import restoring_global_state
from potluck.training.pooled_convolution import pooled_convolution, vector_widths

MAX_CHANNELS = 64
"""With more input channels, fusing gains little. `benchmarks/fusion.py` measures that."""

_RELUS = (functional.relu, torch.relu, Tensor.relu)
_RELUS_IN_PLACE = (torch.relu_, Tensor.relu_)
_MAX_POOLS = (functional.max_pool2d, torch.max_pool2d)
_CANNOT_FUSE = "so the layer cannot be fused. Set POTLUCK_KERNELS=off."

Trial = Callable[[nn.Module], object]
"""A function that runs a forward pass of the model that it is given."""


def fuse_convolutions(model: nn.Module, trial: Trial) -> tuple[str, ...]:
    """Fuse the convolutions whose outputs are only pooled and rectified, and return their names.

    `trial` shows what becomes of each layer's output, as the model evaluates and as it trains.
    """
    names = [
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Conv2d and "forward" not in vars(layer) and _is_suitable(layer)
    ]
    if not (names and vector_widths()):
        return ()
    try:
        with restoring_global_state():
            torch.set_num_threads(1)
            with torch.no_grad():
                names = _trace(model, names, trial)
            if names:  # on a copy, since a training pass changes such things as batch norm
                with torch.enable_grad():
                    names = _trace(deepcopy(model).train(), names, trial)
    except Exception:  # the model needs real tensors, or has a fault that recurs in training
        return ()
    for layer in _convolutions(model, names).values():
        vars(layer)["forward"] = partial(_forward, layer, partial(_Call, vector_widths()[0]))
    return tuple(names)


def _trace(model: nn.Module, names: Collection[str], trial: Trial) -> list[str]:
    """Run the trial with these layers fused, and return those that never fell back on PyTorch."""
    layers = _convolutions(model, names)
    calls: list[_TracedCall] = []

    def record(layer: nn.Conv2d, images: Tensor) -> _Call:
        calls.append(_TracedCall(vector_widths()[0], layer, images))
        return calls[-1]

    for layer in layers.values():
        vars(layer)["forward"] = partial(_forward, layer, record)
    try:
        trial(model)
    finally:
        for layer in layers.values():
            del layer.forward
    for call in calls:
        call.compute_kept_outputs()
    fused = {call.layer for call in calls if call.was_fused}
    fused -= {call.layer for call in calls if call.was_unfused}
    return [name for name, layer in layers.items() if layer in fused]


def _convolutions(model: nn.Module, names: Collection[str]) -> dict[str, nn.Conv2d]:
    return {name: cast(nn.Conv2d, model.get_submodule(name)) for name in names}


def _is_suitable(layer: nn.Conv2d) -> bool:
    """Return whether the extension can run a convolution, and runs it faster.

    Models change these attributes after they have built a layer, and even between its calls.
    """
    padding = _padding(layer)
    return (
        layer.kernel_size in ((3, 3), (5, 5))
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and layer.padding_mode == "zeros"
        and isinstance(padding, tuple)
        and len(padding) == 2
        and max(padding) < layer.kernel_size[0]
        and layer.in_channels <= MAX_CHANNELS
    )


def _padding(layer: nn.Conv2d) -> tuple[int, int]:
    """Return the rows and columns of zeros on each side, even if they are given as "same"."""
    if isinstance(layer.padding, str):
        return (layer.kernel_size[0] // 2 if layer.padding == "same" else 0,) * 2
    return cast(tuple[int, int], layer.padding)


def _forward(
    layer: nn.Conv2d, start_call: "Callable[[nn.Conv2d, Tensor], _Call]", input: Tensor
) -> Tensor:
    if not _can_defer(layer, input):
        return nn.Conv2d.forward(layer, input)
    return start_call(layer, input).stand_in()


def _can_defer(layer: nn.Conv2d, images: Tensor) -> bool:
    """Return whether this call of a layer can be left to the extension."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    weight = layer.weight
    return (
        _is_suitable(layer)
        and weight.shape[2:] == layer.kernel_size
        and type(images) is Tensor
        and images.is_cpu
        and images.dtype == weight.dtype == torch.float32
        and images.ndim == 4
        and images.shape[1] == layer.in_channels
        and images.numel() > 0
        and torch.get_num_threads() == 1  # the extension has one thread, and PyTorch would use all
        and not (layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks)
        and not torch.is_autocast_enabled("cpu")
        and not torch.is_inference_mode_enabled()  # its tensors do not count their changes
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        # This is off within an autograd Function, as in `checkpoint`, which would attach its
        # gradient to the stand-in.
        and torch._C._is_fwd_grad_enabled()
    )


class _Call:
    """One call of a convolution, which has not been computed yet."""

    def __init__(self, lanes: int, layer: nn.Conv2d, images: Tensor) -> None:
        self.layer, self._lanes, self._padding = layer, lanes, _padding(layer)
        self._tensors = images, layer.weight, layer.bias
        self._versions = self._current_versions()
        self.has_gradient = torch.is_grad_enabled()
        sides = zip(images.shape[2:], self._padding, layer.kernel_size, strict=True)
        self.output_sides = [side + 2 * pad - kernel + 1 for side, pad, kernel in sides]

    def stand_in(self, is_rectified: bool = False, is_pooled: bool = False) -> "_Deferred":
        """Return a stand-in for the output, after these steps."""
        return _Deferred.of(_Steps(self, is_rectified, is_pooled))

    def fused(self) -> Tensor:
        return pooled_convolution(*self._unchanged_tensors(), self._padding, self._lanes)

    def unfused(self) -> Tensor:
        return functional.conv2d(*self._unchanged_tensors(), padding=self._padding)

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self._tensors if tensor is not None]

    def _has_changed(self) -> bool:
        return self._current_versions() != self._versions

    def _unchanged_tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self._has_changed():
            raise RuntimeError(
                "The model changed a convolution's input or weights in place before it used the "
                f"output, {_CANNOT_FUSE}"
            )
        return self._tensors


class _TracedCall(_Call):
    """A call in the trial, which notes what becomes of its output."""

    was_fused = False
    """Whether the extension has computed the pooled and rectified output."""
    was_unfused = False
    """Whether PyTorch has had to compute the full-size output."""

    def __init__(self, lanes: int, layer: nn.Conv2d, images: Tensor) -> None:
        super().__init__(lanes, layer, images)
        # A change that is made through `.data` shows only in the values.
        self._copies = [(t, t.detach().clone()) for t in self._tensors if t is not None]
        self._stand_ins: list[weakref.ref[_Deferred]] = []

    def stand_in(self, is_rectified: bool = False, is_pooled: bool = False) -> "_Deferred":
        deferred = super().stand_in(is_rectified, is_pooled)
        self._stand_ins.append(weakref.ref(deferred))
        return deferred

    def compute_kept_outputs(self) -> None:
        """Compute the stand-ins that outlive the forward pass, since other code may read them."""
        for reference in self._stand_ins:
            if (deferred := reference()) is not None:
                deferred._computed()

    def fused(self) -> Tensor:
        self.was_fused = True
        return super().fused()

    def unfused(self) -> Tensor:
        self.was_unfused = True
        return super().unfused()

    def _has_changed(self) -> bool:
        return super()._has_changed() or not all(
            torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in self._copies
        )


class _Steps(NamedTuple):
    """A convolution's call, and which of the other two steps have followed it."""

    call: _Call
    is_rectified: bool = False
    is_pooled: bool = False

    def rectified(self) -> "_Steps":
        return _Steps(self.call, True, self.is_pooled)

    def pooled(self) -> "_Steps":
        return _Steps(self.call, self.is_rectified, True)

    def compute(self) -> Tensor:
        with torch.set_grad_enabled(self.call.has_gradient):
            if self.is_rectified and self.is_pooled:
                return self.call.fused()
            output = self.call.unfused()
            output = functional.max_pool2d(output, 2) if self.is_pooled else output
            return output.relu() if self.is_rectified else output


class _Deferred(Tensor):
    """A stand-in for the result of some `_Steps`, which is computed when it is first needed."""

    _steps: _Steps
    _result: Tensor | None = None

    @staticmethod
    def of(steps: _Steps) -> "_Deferred":
        # A custom autograd Function gets the stand-in itself. Its gradient must then fail to fit,
        # and not be dropped in silence.
        deferred = Tensor._make_wrapper_subclass(_Deferred, (0,), requires_grad=True)
        deferred._steps = steps
        return deferred

    def _computed(self) -> Tensor:
        if self._result is None:
            self._result = self._steps.compute()
        return self._result

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], _Deferred) and first._result is None:
            steps = first._steps
            if steps.call.has_gradient == torch.is_grad_enabled():
                if func in _RELUS_IN_PLACE or (func in _RELUS and kwargs.get("inplace")):
                    first._steps = steps.rectified()
                    return first._computed() if steps.is_pooled else first
                if func in _RELUS:
                    return _follow(steps.rectified())
                if func in _MAX_POOLS and _is_first_halving(steps, *args[1:], **kwargs):
                    return _follow(steps.pooled())
        args, kwargs = tree_map_only(_Deferred, _Deferred._computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **keywords: Any) -> Any:
        """Refuse code that bypasses `__torch_function__`, which would see an empty tensor."""
        raise RuntimeError(
            f"TorchScript, C++ or a backward hook used a convolution's output, {_CANNOT_FUSE}"
        )


def _follow(steps: _Steps) -> Tensor:
    """Return the result of all three steps, or a stand-in while one of them is missing."""
    if steps.is_rectified and steps.is_pooled:
        return steps.compute()
    return steps.call.stand_in(steps.is_rectified, steps.is_pooled)


def _is_first_halving(
    steps: _Steps,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    """Return whether `max_pool2d` with these arguments is the pooling that the extension does."""
    sides = steps.call.output_sides
    return (
        kernel_size in (2, (2, 2), [2, 2])
        and (stride or kernel_size) in (2, (2, 2), [2, 2])
        and padding in (0, (0, 0), [0, 0])
        and dilation in (1, (1, 1), [1, 1])
        and not (steps.is_pooled or return_indices)
        and min(sides) >= 2
        and not (ceil_mode and any(side % 2 for side in sides))
    )
