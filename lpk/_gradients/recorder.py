"""Following parameters through a forward pass, up to the calls where they meet samples."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpk._gradients.batches import leaves, map_tensors, tensors
from lpk._gradients.calls import Call, Site, Tap
from lpk._gradients.interception import Interceptor
from lpk._gradients.isolation import Sandbox, random_state
from lpk._gradients.rules import BROADCASTS, RULES
from lpk._gradients.sources import Source

_COPIES = frozenset(
    getattr(Tensor, name) for name in ("to", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous")
)
_BROADCASTS = frozenset(BROADCASTS)


def tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """This runs for every torch function, so it looks no deeper than torch's own signatures go."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class Recorder(Interceptor):
    """Collects `calls`, each with the taps on its results.

    A result is a source in its turn if no data went into it, or if its site is in `shared`.
    """

    def __init__(self, sandbox: Sandbox, shared: Collection[Site]) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.shared = shared
        self.calls: list[tuple[Call, list[Tap]]] = []
        self.forget_derived()

    def forget_derived(self) -> None:
        self.sources = {id(p): Source(p, (name,), is_parameter=True) for name, p in self.sandbox.parameters.items()}

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.record(function, args, kwargs, tensor_arguments(args, kwargs))

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: list[Tensor]) -> Any:
        sources = [self.sources[id(tensor)] for tensor in arguments if id(tensor) in self.sources]
        if not sources or not torch.is_grad_enabled() or function is torch.autograd.grad:
            return function(*args, **kwargs)
        with_data = len(sources) < len(arguments) and function not in _COPIES
        state = random_state(self.sandbox.device) if with_data and function not in RULES else None
        output = function(*args, **kwargs)
        if isinstance(output, Tensor | tuple | list):
            with torch._C.DisableTorchFunction():
                sources = [source for source in sources if source.tensor.requires_grad]
                if sources and (taps := self._sort_results(function, args, kwargs, output, sources, with_data)):
                    self.calls.append((self._detached_call(function, args, kwargs, state), taps))
                    if isinstance(output, Tensor):  # a source that took in data in place is one no longer
                        self.sources.pop(id(output), None)
        return output

    def _sort_results(
        self, function: Any, args: Any, kwargs: Any, output: Any, sources: list[Source], with_data: bool
    ) -> list[Tap]:
        """Note the results that are sources, and return taps on the others."""
        names = tuple(dict.fromkeys(name for source in sources for name in source.names))
        taps = []
        for place, result in enumerate(tensors(output)):
            if result.grad_fn is None:
                continue
            site = Site(function, names, place, result.ndim)
            if result.ndim and (with_data or function in _BROADCASTS) and site not in self.shared:
                taps.append(Tap.on(result, site, self.sources))
            elif function in _COPIES:
                if (copied := self.sources.get(id(args[0]))) is not None:
                    self.sources[id(result)] = Source(result, copied.names, copied.is_parameter, copied.index)
            else:
                plain = kwargs.get("padding_idx") is None and not kwargs.get("scale_grad_by_freq")
                lookup = function is F.embedding and plain and sources[0].is_parameter
                self.sources[id(result)] = Source(result, names, index=args[0].clone() if lookup else None)
        return taps

    def _detached_call(self, function: Any, args: Any, kwargs: Any, state: list[Tensor] | None) -> Call:
        sources: dict[int, Source] = {}

        def detach(tensor: Tensor) -> Tensor:
            detached = tensor.detach()
            if (source := self.sources.get(id(tensor))) is None:
                # Data belongs to the user, who may refill it while the shares are still needed.
                return detached if tensor.grad_fn is not None else detached.clone()
            if tensor.requires_grad:
                sources[id(detached)] = source
            return detached

        def detach_argument(value: Any) -> Any:
            if isinstance(value, Tensor):
                return detach(value)
            return map_tensors(detach, value) if type(value) in (list, tuple) else value

        device = self.sandbox.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        kwargs = {name: detach_argument(value) for name, value in kwargs.items()}
        return Call(function, tuple(map(detach_argument, args)), kwargs, sources, autocast, state)

    def output_sites(self, module: nn.Module, output: Any) -> list[tuple[Tensor, Site]]:
        """The differentiable tensors that a module of the model returned."""
        name = self.sandbox.module_names.get(id(module))
        if name is None:
            return []
        with torch._C.DisableTorchFunction():
            return [
                (leaf, Site(name, (), path, leaf.ndim))
                for path, leaf in leaves(output)
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None and leaf.ndim and id(leaf) not in self.sources
            ]
