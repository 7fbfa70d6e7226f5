"""How a recording knows its model again: by its parameters, and by one call of a module with its result."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import Batch, LossFn, leaves, map_tensors
from lpk._errors import LPKError, is_out_of_memory, require_module
from lpk._gradients.tracing.interception import CallListener, listening
from lpk._interrupts import interruptible
from lpk._isolation.model import IsolatedModel, TrackedModel, refuse_compiled
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.twin import SMALL_TENSOR_BYTES, Twin
from lpk._isolation.values import ModelValues
from lpk._recording.additions import LaterParts
from lpk._recording.module_floats import floats_of, set_floats
from lpk._recording.reader import RecordingReader
from lpk._storage.files import PathLike
from lpk._storage.plain import stored_as, to_plain
from lpk._weights import Weights, rounding_tolerance, working_dtype


@stored_as("Witness")
@dataclass(frozen=True)
class ReferenceCall:
    """A module's call and its result at the first weights. Shapes alone cannot tell a tanh network from a ReLU one."""

    module: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Tensor]


class _LastCall(CallListener):
    """Finds the last module call that can be stored, which is the outermost where there is one."""

    def __init__(self, model: IsolatedModel) -> None:
        self._names = model.tree().names
        self.found: tuple[str, Any, Any] | None = None

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if id(module) in self._names:
            try:
                to_plain([args, kwargs], lambda tensor: tensor)
            except TypeError:
                return
            self.found = self._names[id(module)], args, kwargs


def _outputs(model: IsolatedModel, module: str, args: Any, kwargs: Any) -> list[Tensor]:
    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
    result = model.module.get_submodule(module)(*args, **kwargs)
    returned = [leaf for _, leaf in leaves(result, objects=False) if isinstance(leaf, Tensor)]
    return [tensor.detach().flatten()[:4096] for tensor in returned if tensor.is_floating_point()]


def take_reference_call(model: IsolatedModel, batch: Batch) -> ReferenceCall | None:
    last = _LastCall(model)
    with listening(last), interruptible():
        try:
            model.losses(batch.few(2).to(model.device))
        except (IndexError, RuntimeError, ValueError, LPKError):  # its rows are not samples that can stand alone
            model.losses(batch.to(model.device))
    if last.found is None:
        return None
    module, args, kwargs = last.found
    try:
        return ReferenceCall(module, list(args), kwargs, _outputs(model, module, args, kwargs))
    except RuntimeError as error:  # it needs what `loss_fn` sets up around it, such as a default dtype
        if is_out_of_memory(error):
            raise
        return None


def opened_for(folder: PathLike, model: nn.Module, loss_fn: LossFn) -> RecordingReader:
    """The recording in `folder`, on the model's device. Refuses a model other than the recorded one."""
    if not isinstance(folder, str | os.PathLike):
        raise LPKError(f"Expected the folder that was given to Tracker as record, and got a {type(folder).__name__}.")
    require_module(model)
    refuse_compiled(model)
    parameters = Weights(model.named_parameters())
    recording = RecordingReader(Path(folder), TrackedModel.of(model, parameters).device)
    start = recording.start
    initial = ModelValues(start["tracked"] | start["untracked"], start["buffers"])
    for steps, addition in recording.additions.items():
        if absent := addition.weights.keys() - parameters.keys():
            raise LPKError(
                f"The recorded model gained a parameter {min(absent)} after {steps} steps, and this one lacks it. Pass "
                "a model with all the parts that training ended with."
            )
    _require_same_parameters(parameters, initial.weights)
    if recording.additions or start["floats"] and start["floats"] != floats_of(model):
        LaterParts(model := Twin(model, SMALL_TENSOR_BYTES).model, recording.additions).show_as_at(0)
        set_floats(model, start["floats"])
    sandbox = Sandbox(TrackedModel(model, {name: model.get_parameter(name) for name in start["tracked"]}), loss_fn)
    if (call := start["witness"]) is not None:
        calling = Sandbox(sandbox.model, lambda own, given: own.get_submodule(call.module)(*given[0], **given[1]))
        args, kwargs = calling.placed((call.args, call.kwargs))
        placed = ReferenceCall(call.module, args, kwargs, call.outputs)
        sandbox.run(lambda isolated: _require_same_function(isolated, placed, start["epsilon"]), initial)
    return recording


def _require_same_parameters(parameters: Weights, recorded: Weights) -> None:
    def form(weights: Weights, name: str) -> str:
        if name not in weights:
            return "absent"
        dtype = working_dtype(weights[name].dtype) if weights[name].is_floating_point() else weights[name].dtype
        return f"{tuple(weights[name].shape)} in {str(dtype).removeprefix('torch.')}"

    for name in (*recorded, *parameters):
        if form(parameters, name) != form(recorded, name):
            raise LPKError(
                f"This is a different model from the recorded one: parameter {name} is {form(parameters, name)} "
                f"here and {form(recorded, name)} in the recording."
            )


def _require_same_function(model: IsolatedModel, call: ReferenceCall, epsilon: float) -> None:
    """Refuse a `model` that, at the recording's first weights, gives another result for `call`."""
    refusal = "The model computes something else than the recorded one at the same weights; pass the same architecture."
    try:
        outputs = _outputs(model, call.module, call.args, call.kwargs)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LPKError(refusal) from error
    tolerance = max(1e-3, 4 * rounding_tolerance(epsilon))  # it may be another machine's arithmetic
    if [t.shape for t in outputs] != [t.shape for t in call.outputs] or any(
        torch.dist(found, expected) > tolerance * expected.norm()
        for found, expected in zip(outputs, call.outputs, strict=True)
    ):
        raise LPKError(refusal)
