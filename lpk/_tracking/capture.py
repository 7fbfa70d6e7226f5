"""Reading each sample's share of the gradient out of the user's own backward pass."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lpk._errors import LPKError
from lpk._gradients.batches import map_tensors
from lpk._gradients.calls import Call, Result, Site, Tap
from lpk._gradients.interception import unobserved
from lpk._gradients.isolation import Sandbox, full_precision
from lpk._gradients.plan import rounding_of
from lpk._gradients.recorder import Recorder, tensor_arguments
from lpk._gradients.terms import Term
from lpk._tracking.identity import Identity, Offer
from lpk._tracking.outputs import Inflow, Output, pull_back_rows


@dataclass
class Arrival:
    """What one backward pass brought for one batch."""

    terms: dict[str, list[Term]] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)


@dataclass
class _Backward:
    retain_graph: bool
    arrivals: dict[Offer, Arrival] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    offer: Offer | None = None
    fault: Exception | None = None
    busy: bool = False


@dataclass(frozen=True)
class _Returned:
    """A module's output, with each differentiable tensor, its site and its version."""

    module: nn.Module
    output: Any
    found: list[tuple[Tensor, Site, int]]


class Capture(Recorder):
    """Calls `before_backward()` and `after_backward(arrivals)` around each of the user's backward passes.

    All that a forward pass leaves here belongs to hooks on its graph, and so is freed with that graph.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        before_backward: Callable[[], None],
        after_backward: Callable[[dict[Offer, Arrival]], None],
    ) -> None:
        super().__init__(sandbox, set())
        self.identity = Identity()
        self.paths: dict[str, str] = {}
        self.known: Any = {}
        self.unknown: set[Site] = set()
        self.training_when_unknown: list[nn.Module] = []
        self.wrapper: nn.Module | None = None
        self.unwrapped = False
        self._before_backward, self._after_backward = before_backward, after_backward
        self._running: list[tuple[nn.Module, int]] = []
        self._returned: list[_Returned] = []
        self._edges: list[tuple[GradientEdge, Inflow]] = []
        self._backward: _Backward | None = None
        self._serials = itertools.count()

    def expect(self, offer: Offer) -> None:
        self.shared, self.known = offer.plan.shared, offer.plan.layouts
        self._running, self._returned, self.calls = [], [], []

    def forget_graphs(self) -> None:
        self._edges = []
        self.forget_derived()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = tensor_arguments(args, kwargs)
        offer = self.identity.marked(arguments) if self.identity.marks else None
        output = self.record(function, args, kwargs, arguments)
        if offer is not None:
            if self._running or self.calls:
                self.identity.saw(offer)
            elif isinstance(output, Tensor | tuple | list):
                self.identity.mark(output, offer)
        if self.calls and not self._running:
            with torch._C.DisableTorchFunction():
                self._bind()
        return output

    def enter_module(self, module: nn.Module) -> None:
        if id(module) in self.sandbox.module_names:
            self._running.append((module, len(self._returned)))
        elif isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            self.unwrapped |= module.module is self.sandbox.model and module is not self.wrapper

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self._running or self._running[-1][0] is not module:
            return
        _, first_inside = self._running.pop()
        with torch._C.DisableTorchFunction():
            if self._backward is None:
                found = [(t, site, t._version) for t, site in self.output_sites(module, output) if site in self.known]
                if found:  # the outermost output that the self-check knows stands for those inside it
                    self._returned[first_inside:] = [_Returned(module, output, found)]
            if not self._running and (self.calls or self._returned):
                self._bind()

    def _bind(self) -> None:
        """Hook the calls and outputs that have been collected, now that it is known whose they are."""
        calls, returned, self.calls, self._returned = self.calls, self._returned, [], []
        # A checkpoint's second forward pass belongs to the batch whose backward pass has reached it.
        offer = (self._backward and self._backward.offer) or self.identity.claim()
        taps = [tap for _, found in calls for tap in found]
        outputs = [[Tap.on(leaf, site, self.sources) for leaf, site, _ in entry.found] for entry in returned]
        fault = offer if isinstance(offer, LPKError) else offer.fault
        if isinstance(offer, Offer) and fault is None:
            fault = _row_mismatch(offer, [tap for found in outputs for tap in found] or taps)
        if fault is not None or not isinstance(offer, Offer):
            for tap in taps:  # it matters only if this is a training pass
                tap.on_gradient(lambda *_: self._report(fault))
            return
        offer.general |= offer.plan.general
        for call, found in calls:
            for tap in found:
                if offer.plan.rows(tap, offer.batch.size) is not None:
                    tap.on_gradient(self._hook(offer, self._call_hook(offer, call, alone=len(found) == 1)))
                    continue
                offer.general.update(tap.site.parameters)
                if tap.site not in self.unknown:
                    self.unknown.add(tap.site)
                    self.training_when_unknown = self.sandbox.training_modules()
        for entry, found in zip(returned, outputs, strict=True):
            self._bind_output(offer, entry, found)

    def _report(self, fault: Exception | None) -> None:
        if self._backward is not None:
            self._backward.fault = fault

    def _bind_output(self, offer: Offer, returned: _Returned, taps: list[Tap]) -> None:
        value = map_tensors(lambda tensor: tensor.detach().clone(), returned.output)
        output = Output(self.sandbox.module_names[id(returned.module)], value, next(self._serials))
        unchanged = all(leaf._version == version for leaf, _, version in returned.found)
        for tap in sorted(taps, key=lambda tap: tap.edge.node._sequence_nr()):
            if offer.plan.rows(tap, offer.batch.size) is None:
                continue
            if unchanged:
                tap.on_gradient(self._hook(offer, _output_hook(offer, output, tap.edge.node._sequence_nr())))
            if offer.general and all(edge[:2] != tap.edge[:2] for edge, _ in self._edges):
                inflow = Inflow()
                tap.on_gradient(self._hook(offer, self._general_hook(offer, tap.edge.output_nr, inflow)))
                self._edges.append((tap.edge, inflow))

    def _hook(self, offer: Offer, work: Callable[[Arrival, Result, Tensor], None]) -> Callable[[Result, Tensor], None]:
        def hook(result: Result, grad: Tensor) -> None:
            backward = self._backward
            if backward is not None and not backward.busy:  # neither `autograd.grad` nor lpk's own pulling back
                backward.busy, backward.offer = True, offer
                try:
                    with full_precision(self.sandbox.device):
                        work(backward.arrivals.setdefault(offer, Arrival()), result, grad)
                finally:
                    backward.busy = False

        return hook

    def _call_hook(self, offer: Offer, call: Call, alone: bool) -> Callable[[Arrival, Result, Tensor], None]:
        def work(arrival: Arrival, result: Result, grad: Tensor) -> None:
            assert self._backward is not None
            offer.epsilon = max(offer.epsilon, rounding_of(grad.dtype, grad.device))
            found = offer.plan.shares([(call, result, grad)], offer.batch.size, self.sandbox, offer.general, self.paths)
            for name, terms in found.items():
                arrival.terms.setdefault(name, []).extend(terms)
            self._backward.calls.append(call)
            if alone and not self._backward.retain_graph:
                call.release()

        return work

    def _general_hook(self, offer: Offer, position: int, inflow: Inflow) -> Callable[[Arrival, Result, Tensor], None]:
        earlier = list(self._edges)

        def work(arrival: Arrival, result: Result, grad: Tensor) -> None:
            rows = offer.plan.rows(result, offer.batch.size)
            assert rows is not None
            own, inflow.total = grad if inflow.total is None else grad - inflow.total.reshape(grad.shape), None
            names = [name for name, p in self.sandbox.parameters.items() if name in offer.general and p.requires_grad]
            edge = GradientEdge(torch._C._current_autograd_node(), position)
            try:
                found = list(pull_back_rows(self.sandbox, names, edge, own, rows, earlier))
            except RuntimeError:  # a graph that allows one pass only; these gradients will show as unattributed
                return
            for name, term in found:
                arrival.terms.setdefault(name, []).append(term)
                self.paths[name] = "general"

        return work

    @contextmanager
    def backward(self, retain_graph: bool, inputs: Any) -> Iterator[None]:
        if self._backward is not None:  # inside a reentrant checkpoint
            yield
            return
        with unobserved():
            self._before_backward()
        backward = self._backward = _Backward(retain_graph)
        try:
            yield
        finally:
            self._backward, self._running, self.calls = None, [], []
        if not retain_graph:
            for call in backward.calls:
                call.release()
            self.forget_graphs()
        if backward.fault is not None:
            raise backward.fault
        if inputs is not None:
            chosen = {
                id(tensor) for tensor in tensor_arguments((inputs if isinstance(inputs, Tensor) else [*inputs],), {})
            }
            for arrival in backward.arrivals.values():
                arrival.terms = {n: t for n, t in arrival.terms.items() if id(self.sandbox.parameters[n]) in chosen}
        with unobserved():
            self._after_backward({offer: arrival for offer, arrival in backward.arrivals.items() if arrival.terms})


def _output_hook(offer: Offer, output: Output, order: int) -> Callable[[Arrival, Result, Tensor], None]:
    def work(arrival: Arrival, result: Result, grad: Tensor) -> None:
        rows = offer.plan.rows(result, offer.batch.size)
        assert rows is not None
        output.gradients[result.site.place] = (grad, rows, order)
        if output not in arrival.outputs:
            arrival.outputs.append(output)

    return work


def _row_mismatch(offer: Offer, taps: list[Tap]) -> LPKError | None:
    for tap in taps:
        layout = offer.plan.layouts.get(tap.site)
        if layout is not None and not layout.fits(tap.shape, offer.batch.size):
            return LPKError(
                f"The model produced shape {tuple(tap.shape)} in a pass over a batch of {offer.batch.size} ids. If the "
                "loop filters, splits or joins batches, name the rows that it uses with tracker.observe(batch, ids)."
            )
    return None
