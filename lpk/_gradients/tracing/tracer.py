"""Following parameters through a forward pass, up to the calls where they meet samples."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk import _torch
from lpk._data.batches import PLAIN_TYPES, leaves, tensor_arguments, tensors
from lpk._gradients.layers.registry import KINDS, RULES
from lpk._gradients.layers.scaling import Scaling
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.interception import CallListener
from lpk._gradients.tracing.sources import ParameterSource
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import present_autocast
from lpk._isolation.randomness import random_state

_COPIES = frozenset(
    getattr(Tensor, name) for name in ("to", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous")
)
# For each module's name, the keys of some of its outputs, by their place and their number of axes.
KnownOutputs = dict[str, dict[tuple[Any, int], OutputKey]]
# A tensor that a module returned, its key, and its version at the time.
ModuleOutput = tuple[Tensor, OutputKey, int]


class CallTracer(CallListener):
    """Collects the `calls` in which parameters meet samples, each with its outputs.

    A *source* is a parameter, or a tensor computed from parameters alone. A call's output is a source in its turn if no
    data went into it, or if its key is in `shared`.
    """

    def __init__(self, model: TrackedModel, shared: Collection[OutputKey]) -> None:
        self.model, self.shared = model, shared
        self.calls: list[tuple[LayerCall, list[TracedOutput]]] = []
        self._own_sources: tuple[list[Any], dict[int, ParameterSource]] = [], {}
        self.forget_derived()

    def forget_derived(self) -> None:
        """Let go of all sources but the parameters themselves."""
        if self._own_sources[0] != (parameters := [*self.model.parameters, *map(id, self.model.parameters.values())]):
            own = {id(p): ParameterSource(p, (n,), is_parameter=True) for n, p in self.model.parameters.items()}
            self._own_sources = parameters, own
        self.sources = self._own_sources[1].copy()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = tensor_arguments(args, kwargs)
        if not self.concerns(function, arguments):
            return function(*args, **kwargs)
        state = self.state_before(function, arguments)
        result = function(*args, **kwargs)
        self.trace(function, args, kwargs, arguments, result, state)
        return result

    def concerns(self, function: Any, arguments: list[Tensor]) -> bool:
        """Whether a call is to be traced: it takes a source, and builds the autograd graph."""
        has_source = True in map(self.sources.__contains__, map(id, arguments))
        return has_source and torch.is_grad_enabled() and function is not torch.autograd.grad

    def state_before(self, function: Any, arguments: list[Tensor]) -> list[Tensor] | None:
        """The random state, for a call that may have to be run again."""
        needed = function not in RULES and self._takes_data(function, arguments)
        return random_state(self.model.device) if needed else None

    def _takes_data(self, function: Any, arguments: list[Tensor]) -> bool:
        if function is Tensor.__getitem__:  # one index, such as an expert's number, picks a part of the parameter
            with _torch.NoFunctionModes():
                return any(tensor.ndim for tensor in arguments if id(tensor) not in self.sources)
        return function not in _COPIES and False in map(self.sources.__contains__, map(id, arguments))

    def trace(
        self, function: Any, args: Any, kwargs: Any, arguments: list[Tensor], result: Any, state: list[Tensor] | None
    ) -> None:
        """Note a call that `concerns` the tracer and has returned `result`."""
        if type(result) is not Tensor and not isinstance(result, Tensor | tuple | list):
            return
        with _torch.NoFunctionModes():
            sources = [own for own in map(self.sources.get, map(id, arguments)) if own and own.tensor.requires_grad]
            with_data = self._takes_data(function, arguments)
            if sources and (outputs := self._sort_results(function, args, kwargs, result, sources, with_data)):
                self.calls += [(self._detached_call(function, args, kwargs, state), outputs)]
                if (key := id(result)) in self.sources:  # a source that took in data in place is one no longer
                    del self.sources[key]

    def _sort_results(
        self, function: Any, args: Any, kwargs: Any, result: Any, sources: list[ParameterSource], with_data: bool
    ) -> list[TracedOutput]:
        """Note the results that are sources, and return the others."""
        names = (*{name: None for source in sources for name in source.names},)
        outputs = []
        for place, tensor in enumerate(tensors(result)):
            if tensor.grad_fn is None:
                continue
            key = OutputKey(function, names, place, tensor.ndim)
            if tensor.ndim and (with_data or KINDS.get(function) == "broadcast") and key not in self.shared:
                outputs += [TracedOutput.of(tensor, key, self.sources)]
            elif function in _COPIES:
                if (copied := self.sources.get(id(args[0]))) is not None:
                    self.sources[id(tensor)] = replace(copied, tensor=tensor)
            else:
                scales = kwargs.get("scale_grad_by_freq") and len(args[0].unique()) < args[0].numel()
                plain = kwargs.get("padding_idx") is None and not scales
                lookup = function is F.embedding and plain and sources[0].is_parameter
                index, scaling = args[0].clone() if lookup else None, Scaling.of(function, args, kwargs, tensor)
                scaled = None if scaling is None else self.sources.get(id(scaling.scaled))
                self.sources[id(tensor)] = ParameterSource(tensor, names, False, index, scaling, scaled)
        return outputs

    def _detached_call(self, function: Any, args: Any, kwargs: Any, state: list[Tensor] | None) -> LayerCall:
        call = LayerCall(function, [], {}, {}, [], [], [*kwargs], present_autocast(self.model.device), state)
        call.args[:] = self._detached(args, call)
        if kwargs:
            call.kwargs.update(zip(kwargs, self._detached(kwargs.values(), call), strict=True))
        return call

    def _detached(self, values: Collection[Any], call: LayerCall) -> list[Any]:
        """`values` cut off from the graph. What they hold is added to `call`."""
        found, tensors, borrowed, settings = list[Any](), call.tensors, call.borrowed, call.settings
        for value, source in zip(values, map(self.sources.get, map(id, values)), strict=True):
            if type(value) in PLAIN_TYPES or type(value) is tuple and {*map(type, value)} <= PLAIN_TYPES:
                settings += [value]
            elif type(value) in (list, tuple):
                settings += [(Ellipsis, len(value))]
                value = type(value)(self._detached(value, call))
            elif type(value) is not Tensor and source is None and not isinstance(value, Tensor):
                settings += [value]
            else:
                is_data, is_trained = source is None and value.grad_fn is None, source and value.requires_grad
                value = value.data.clone() if is_data else value.detach()  # the user may refill their data
                settings += [Tensor]
                tensors += [value]
                borrowed += [] if is_data else [value]
                if source and is_trained:
                    call.sources[id(value)] = source
            found += [value]
        return found

    def module_outputs(
        self, name: str, result: Any, known: Mapping[Any, OutputKey] | None = None
    ) -> list[ModuleOutput]:
        """The differentiable tensors that the module `name` returned, without those in an object such as a cache.

        Given the module's entry of some `KnownOutputs`, others are left out too.
        """
        found: list[ModuleOutput] = []
        with _torch.NoFunctionModes():
            for path, leaf in [((), result)] if type(result) is Tensor else leaves(result, objects=False):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None and leaf.ndim and id(leaf) not in self.sources:
                    if known is None:
                        found += [(leaf, OutputKey(name, (), path, leaf.ndim), _torch.version(leaf))]
                    elif (path, leaf.ndim) in known:
                        found += [(leaf, known[path, leaf.ndim], _torch.version(leaf))]
        return found
