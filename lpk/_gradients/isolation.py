"""Running the user's model for lpk's own purposes without leaving a trace on training."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from lpk._errors import LPKError, require_module
from lpk._gradients.interception import unobserved


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast off, which costs nothing when it is off already."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def random_state(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def forked_randomness(device: torch.device) -> Iterator[None]:
    state, numpy_state, python_state = random_state(device), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        set_random_state(state, device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def weights_set(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Point parameters at other values. Their own memory is never written, so it comes back bit for bit."""
    own = [(parameters[name], parameters[name].data) for name in weights]
    try:
        for name, values in weights.items():
            parameters[name].data = values.to(parameters[name].dtype)
        yield
    finally:
        for parameter, values in own:
            parameter.data = values


class Sandbox:
    """A model, and the `parameters` of interest by name; some may live outside the model."""

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        require_module(model)
        if not parameters:
            raise LPKError("The model has no parameter that requires a gradient; unfreeze at least one.")
        self.model = model
        self.parameters = dict(parameters)
        self.modules = dict(model.named_modules())
        self.module_names = {id(module): name for name, module in self.modules.items()}
        self.device = next(iter(parameters.values())).device
        # With max_norm, an embedding writes to its own weight in the forward pass.
        embeddings = {n: m for n, m in self.modules.items() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        self._renormed = {name: module.weight for name, module in embeddings.items() if module.max_norm is not None}
        self._refuse_unsupported()

    def _refuse_unsupported(self) -> None:
        for name, module in self.modules.items():
            if hasattr(module, "_orig_mod") or module._compiled_call_impl or isinstance(module, torch.jit.ScriptModule):
                raise LPKError(
                    f"{name or 'The model'} went through torch.compile or TorchScript, which hides its layers "
                    "from lpk. Train the uncompiled model."
                )
        for name, parameter in self.parameters.items():
            if isinstance(parameter, nn.UninitializedParameter):
                raise LPKError(f"{name} belongs to a lazy module and has no shape yet; run one forward pass first.")
            if parameter.is_complex():
                raise LPKError(f"{name} is complex, and lpk needs real parameters; keep its two parts as a last axis.")
            if parameter.device != self.device:
                raise LPKError(f"{name} is on {parameter.device} and others on {self.device}; use one device.")

    def epsilon(self) -> float:
        return max(torch.finfo(parameter.dtype).eps for parameter in self.parameters.values())

    def buffers(self) -> dict[str, Tensor]:
        return {f"{prefix}.{name}".lstrip("."): buffer for prefix, _, name, buffer in self._buffer_slots()}

    def _buffer_slots(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for prefix, module in self.modules.items():
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    yield prefix, module, name, buffer

    def training_modules(self) -> list[nn.Module]:
        return [module for module in self.modules.values() if module.training]

    @contextmanager
    def buffers_set(self, buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """Give the model copies of `buffers`, and of its own where none is given."""
        own = [(module, module._buffers) for module in self.modules.values()]
        try:
            for module, slots in own:  # a new dict, since a forward pass may also register a buffer
                vars(module)["_buffers"] = dict(slots)
            for prefix, module, name, buffer in list(self._buffer_slots()):
                module._buffers[name] = buffers.get(f"{prefix}.{name}".lstrip("."), buffer).detach().clone()
            yield
        finally:
            for module, slots in own:
                vars(module)["_buffers"] = slots

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Keep buffers, random state and the user's gradient hooks out of what runs inside."""
        with unobserved(), forked_randomness(self.device), self.buffers_set({}):
            hooks = [(found, dict(found)) for p in self.parameters.values() if (found := p._backward_hooks)]
            try:
                for found, _ in hooks:
                    found.clear()
                yield
            finally:
                for found, saved in hooks:
                    found.update(saved)

    @contextmanager
    def isolated(self, training: Iterable[nn.Module] = ()) -> Iterator[None]:
        """The setting of lpk's own passes: shielded, at full precision, and in eval mode but for `training`."""
        with (
            self.shielded(),
            self._attributes_kept(),
            weights_set(self._renormed, {name: weight.detach().clone() for name, weight in self._renormed.items()}),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False, cache_enabled=False),
            _without_reentrant_checkpoints(),
            _uncompiled(),
            self._recurrent_backward_allowed(),
        ):
            # Flags are set directly: `train()` can be overridden to do more, such as merging LoRA weights.
            for flag, modules in ((False, self.modules.values()), (True, training)):
                for module in modules:
                    vars(module)["training"] = flag
            if "_original_forward" in vars(self.model):  # accelerate's replacement turns autocast on
                vars(self.model)["forward"] = vars(self.model)["_original_forward"]
            frozen = [parameter for parameter in self.parameters.values() if not parameter.requires_grad]
            try:
                for parameter in frozen:  # frozen in mid-run: its earlier steps may still be in the momentum
                    parameter.requires_grad_(True)
                yield
            finally:
                for parameter in frozen:
                    parameter.requires_grad_(False)

    @contextmanager
    def _attributes_kept(self) -> Iterator[None]:
        """A forward pass may set attributes: a counter, a cache, a recurrent state."""
        saved = [(vars(module), dict(vars(module))) for module in self.modules.values()]
        try:
            yield
        finally:
            for attributes, values in saved:
                for name in attributes.keys() - values.keys():
                    del attributes[name]
                attributes.update(values)

    @contextmanager
    def _recurrent_backward_allowed(self) -> Iterator[None]:
        """cuDNN refuses the backward pass of a recurrent layer in eval mode."""
        if self.device.type == "cuda" and any(isinstance(module, nn.RNNBase) for module in self.modules.values()):
            with torch.backends.cudnn.flags(enabled=False):
                yield
        else:
            yield


def _uncompiled() -> AbstractContextManager[Any]:
    """A compiled helper inside the model allows only one backward pass. None exists unless dynamo is loaded."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """`autograd.grad` cannot see through a reentrant checkpoint, so its function is called directly."""
    checkpoint: Any = CheckpointFunction
    nested = "apply" in vars(checkpoint)
    checkpoint.apply = staticmethod(lambda function, _preserve_rng_state, *args: function(*args))
    try:
        yield
    finally:
        if not nested:
            del checkpoint.apply
