"""The self-check: which parameters the rules get right, and which calls' outputs all samples share."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lpk import _torch
from lpk._data.batches import Batch, tensors
from lpk._data.row_taking import rows_taken
from lpk._errors import LPKError, NotFinite
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Term, merge, with_term
from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.layouts import Rows
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.rows.ownership import RowOwners
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.interception import listening
from lpk._gradients.tracing.tracer import CallTracer, KnownOutputs
from lpk._gradients.weighted_check import weighted_check
from lpk._interrupts import interruptible
from lpk._isolation.model import IsolatedModel, TrackedModel

_CHECK_SAMPLES = 13
_MOST_ROUNDS = 5
_NOT_FINITE = "loss_fn gave NaN or infinite losses before any training; look for such values in the data."

# A call, the place of one of its outputs, the gradient there, and its rows.
CallGradient = tuple[LayerCall, int, Tensor, Rows]


@dataclass
class RuleChoices:
    """What the self-check found: which parameters may use the layer rules, and how `loss_fn` treats a batch.

    | Field | Meaning |
    | --- | --- |
    | `rerun` | The parameters whose rules failed, so that autograd goes through each of their calls again |
    | `general` | Those for which that failed too, so that autograd goes through the whole model |
    | `shared` | The calls' outputs that belong to no one sample |
    | `examined` | The calls' outputs that the check has seen, or been repeated for |
    | `returned`, `coupled` | The modules' outputs that the losses depend on, and whether samples share even the last |
    | `final` | The last of those outputs in each pass that was checked |
    | `cuts` | `loss_fn` itself takes rows out of the batch before it calls the model |
    | `hides_size` | `loss_fn` has been seen to return a number of losses that no shape of the batch shows |
    """

    shared: set[OutputKey] = field(default_factory=set)
    examined: set[OutputKey] = field(default_factory=set)
    returned: KnownOutputs = field(default_factory=dict)
    final: set[OutputKey] = field(default_factory=set)
    rerun: set[str] = field(default_factory=set)
    general: set[str] = field(default_factory=set)
    coupled: bool = False
    cuts: bool = False
    hides_size: bool = False
    epsilon: float = 0.0  # the coarsest rounding in the pass
    bytes_per_sample: int = 0  # of a pass and its shares
    output_bytes: int = 0  # of the last module's output for one sample, in float32

    def copy(self) -> "RuleChoices":
        return RuleChoices(**{name: copy.copy(value) for name, value in vars(self).items()})

    def shares(
        self,
        arrived: Iterable[CallGradient],
        size: int,
        model: TrackedModel,
        skip: Collection[str],
        merged: bool = True,
    ) -> Gradients:
        """The gradients of `size` samples, from those that `arrived` at calls. Parameters in `skip` are left out."""
        terms: dict[str, list[Term]] = {}
        for call, place, grad, rows in arrived:
            for name, term, _ in call.shares(place, grad, rows, model, skip, self.rerun):
                terms[name] = with_term(terms.get(name, ()), term)
        return Gradients(size, {name: merge(found) for name, found in terms.items()} if merged else terms)


class _CheckTracer(CallTracer):
    """A tracer that also notes what each module returns, and whether rows are taken outside any module."""

    def __init__(self, model: TrackedModel, shared: Collection[OutputKey], batch: Batch) -> None:
        super().__init__(model, shared)
        self.returned: list[TracedOutput] = []
        self.cuts, self._names, self._depth = False, model.tree().names, 0
        self._data = set(map(id, tensors(batch.data)))

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._depth and args and isinstance(data := args[0], Tensor):
            with _torch.NoFunctionModes():
                if not self._data.isdisjoint((id(data), id(_torch.view_base(data)))):
                    self.cuts |= rows_taken(function, args, kwargs) is not None
        return super().call(function, args, kwargs)

    def enter_module(self, module: nn.Module, frame: FrameType) -> None:
        self._depth += 1

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._depth -= 1
        if (name := self._names.get(id(module))) is not None:
            self.returned += [TracedOutput.of(t, key, self.sources) for t, key, _ in self.module_outputs(name, output)]


class TracedPass:
    """One of lpk's own forward passes, with its `losses`, the `calls` behind its outputs, and their `ownership`."""

    def __init__(self, tracer: CallTracer, model: IsolatedModel, batch: Batch) -> None:
        with listening(tracer), interruptible():
            self.losses = model.losses(batch)
        if not self.losses.requires_grad:
            raise LPKError(
                "loss_fn's result does not depend on any trained parameter. "
                "Call the model that it is given, without torch.no_grad() or .detach()."
            )
        self.calls = {output: call for call, outputs in tracer.calls for output in outputs}
        self.ownership = RowOwners(self.losses, list(self.calls))

    def arrived(self, without: Collection[OutputKey] = ()) -> list[CallGradient]:
        """The gradient at each call's output in which no row has several owners, `without` those of some keys."""
        gradients = {output: grad for output, grad in self.ownership.gradients.items() if output.key not in without}
        all_rows = self.ownership.rows
        return [(self.calls[o], o.key.place, grad, rows) for o, grad in gradients.items() if (rows := all_rows[o])]

    def mixed(self) -> set[OutputKey]:
        """The keys of the outputs in which a row has several owners."""
        return {output.key for output, rows in self.ownership.rows.items() if rows is None}


def _shake(model: IsolatedModel) -> None:
    """Replace all-zero tensors, behind which (LoRA's B, say) gradients vanish and any rule would pass."""
    generator = torch.Generator("cpu").manual_seed(0)
    for parameter in model.parameters.values():
        if not parameter.any():
            parameter.data = 0.02 * torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)


def check_rules(model: IsolatedModel, batch: Batch, earlier: RuleChoices, training: bool) -> RuleChoices:
    """The `earlier` choices, extended by checking the rules against autograd under random weights for the samples."""
    choices, small = earlier.copy(), batch.few(_CHECK_SAMPLES)
    _shake(model)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        tracer = _CheckTracer(model, choices.shared, small)
        try:
            traced = TracedPass(tracer, model, small)
        except Exception:
            if small is not batch:  # report it, if at all, for the batch that the user knows
                small = batch
                continue
            raise
        finite = traced.losses.isfinite()
        if not (finite.any() if training else finite.all()):  # a training row with no labelled token may have 0/0
            raise NotFinite(_NOT_FINITE)
        # Their gradients would take more memory than the pass, so the graph has to say which outputs matter.
        edges = {edge for inputs in traced.ownership.graph.inputs.values() for edge in inputs}
        edges.add(get_gradient_edge(traced.losses)[:2])
        returned = [output for output in tracer.returned if output.edge[:2] in edges and output.shape.numel()]
        if last := returned[-1:]:
            choices.coupled |= RowOwners(traced.losses, last).rows.get(last[0], True) is None
        shared = traced.mixed() - {output.key for output, rows in traced.ownership.rows.items() if rows}
        if not shared or not rounds_left:
            break
        choices.shared |= shared
    activations = sum(grad.nbytes for grad in traced.ownership.gradients.values())
    activations += sum(o.shape.numel() * _torch.output_dtypes(o.edge.node)[o.edge.output_nr].itemsize for o in returned)
    choices.bytes_per_sample = max(choices.bytes_per_sample, 2 * activations // small.size)
    choices.examined |= {output.key for output in traced.calls}
    for key in (output.key for output in returned):
        choices.returned[key.maker] = choices.returned.get(key.maker, {}) | {(key.place, key.ndim): key}
    choices.output_bytes = max([choices.output_bytes, *(4 * output.shape.numel() // small.size for output in last)])
    choices.final |= {output.key for output in last}
    choices.cuts |= tracer.cuts
    choices.epsilon = max(choices.epsilon, coarsest_rounding(traced.ownership.graph))
    _demote_failures(choices, model, traced)
    return choices


def coarsest_rounding(graph: Graph) -> float:
    """The rounding of the coarsest dtype in `graph`: a model may work in lower precision than its parameters have."""
    return max(torch.finfo(dtype).eps for dtype in graph.dtypes() if dtype.is_floating_point)


def _demote_failures(choices: RuleChoices, model: IsolatedModel, traced: TracedPass) -> None:
    """Add to `choices` the parameters that fail. Those of a call whose rows are mixed are settled in each pass."""
    arrived, losses = traced.arrived(), traced.losses
    fails = weighted_check(model, losses, choices.epsilon)
    unsettled = set(model.parameters) - choices.general - {name for key in traced.mixed() for name in key.parameters}
    for demoted in (choices.rerun, choices.general):
        with torch.no_grad():
            gradients = choices.shares(arrived, len(losses), model, set(model.parameters) - unsettled)
            choices.bytes_per_sample += gradients.nbytes // len(losses)
            unsettled &= fails(gradients)
        demoted |= unsettled
