"""Repeating the user's forward pass on a twin, so that autograd can be asked about it without touching their graph.

The modules get the inputs and the random state that they had. Nothing is taken from a call there unless its rows are
proved whatever the data, or it was given the same values as the live call.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._data.batches import leaves, map_tensors
from lpk._gradients.rows.layouts import Labelled, Rows
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.rows.ownership import RowOwners
from lpk._gradients.self_check import TracedPass
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.tracer import CallTracer
from lpk._isolation.model import IsolatedModel
from lpk._isolation.own_work import autocast
from lpk._isolation.randomness import set_random_state
from lpk._isolation.replaced_calls import replaced_calls
from lpk._torch.precision import Precision
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.tags import ModuleCall, same_values


class _Tracer(CallTracer):
    """A tracer that also keeps, in `returned`, each output of the named `modules` that the self-check knows."""

    def __init__(self, model: IsolatedModel, batch: TrainingBatch, modules: set[str]) -> None:
        super().__init__(model, batch.choices.shared)
        self.returned: dict[TracedOutput, Tensor] = {}
        self._names = model.tree().names
        self._known = {name: keys for name, keys in batch.choices.returned.items() if name in modules}

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (name := self._names.get(id(module), "?")) in self._known:
            for leaf, key, _ in self.module_outputs(name, output, self._known[name]):
                self.returned[TracedOutput.of(leaf, key, self.sources)] = leaf


class SecondPass:
    """The live pass on `batch`, run again on a sandbox's `model` in the live modes, under any autocast to `dtype`."""

    def __init__(
        self, model: IsolatedModel, batch: TrainingBatch, calls: Sequence[ModuleCall], dtype: torch.dtype | None
    ) -> None:
        self.model, self.choices, self._took_another_course = model, batch.choices, False
        tracer = _Tracer(model, batch, {call.module for call in calls})
        repeats = [(call.module, functools.partial(self._repeat, call, model.device)) for call in calls]
        set_random_state(batch.random_state, model.device)
        with (
            replaced_calls(model.module, repeats),
            autocast(model.device, dtype),
            Precision.of(model.device).set(full=False),
        ):
            traced = TracedPass(tracer, model, batch.batch.to(model.device))
        self.losses = traced.losses
        self._values = {output: call.data() for output, call in traced.calls.items()}
        self._values |= {output: [value] for output, value in tracer.returned.items()}
        self.ownership = RowOwners(self.losses, list(self._values), for_other_losses=True)
        self._mixes = any(isinstance(module, _torch.BatchNorm) for module in model.training_modules())
        if self._mixes:
            self.ownership.hold_statistics()
        self._by_key: dict[OutputKey, list[TracedOutput]] = {}
        for output in self.ownership.outputs:
            self._by_key.setdefault(output.key, []).append(output)
        self._rows: dict[TracedOutput, Rows | None] = {}
        self._unmatched = set(self.ownership.outputs)

    def _repeat(self, call: ModuleCall, device: torch.device, forward: Any, args: Any, kwargs: Any) -> Any:
        """Run a module's `forward` with the data and the random state that it had in the live `call`."""
        with _torch.NoFunctionModes():
            self._took_another_course |= not call.had(args, kwargs, only_activations=True)
        args, kwargs = _with_live_data(call, args, kwargs)
        set_random_state(call.random_before, device)
        return forward(*args, **kwargs)

    def label(self) -> "SecondPass":
        """Have autograd label the rows, and return this pass. Call it while still inside the sandbox."""
        self._rows = self.ownership.rows
        return self

    def has(self, key: OutputKey) -> bool:
        return key in self._by_key

    def unmatched_parameters(self) -> set[str]:
        return {name for output in self._unmatched for name in output.key.parameters}

    def counterpart(self, live: TracedOutput, origin: LayerCall | ModuleCall) -> TracedOutput | None:
        """The last output not yet matched that has the live one's values. Ask for the live pass's latest first."""
        values = origin.data() if isinstance(origin, LayerCall) else [origin.returned(live.key)]
        for output in () if self._took_another_course else reversed(self._by_key.get(live.key, ())):
            own = self._values[output]
            alike = output in self._unmatched and output.shape == live.shape and len(own) == len(values)
            if alike and all(map(same_values, own, values)):
                self._unmatched.remove(output)
                return output
        return None

    def rows(self, live: TracedOutput, origin: LayerCall | ModuleCall) -> Rows | None:
        """The rows of a `live` output, or None if this pass has no sure counterpart of it."""
        alike = [output for output in self._by_key.get(live.key, ()) if output.shape == live.shape]
        if len(proved := {self.ownership.proved.get(output) for output in alike}) == 1 and None not in proved:
            return proved.pop()
        rows = None if (output := self.counterpart(live, origin)) is None else self._rows.get(output)
        # Through BatchNorm's statistics, even a row that no loss depends on gets a gradient.
        return None if self._mixes and isinstance(rows, Labelled) and not rows.is_complete else rows


def _with_live_data(call: ModuleCall, args: Any, kwargs: Any) -> Any:
    """`args` and `kwargs` with the live call's data, which may be augmented. Activations stay: the graph needs them."""
    live = {path: leaf for path, leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)}
    paths = iter([path for path, leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)])

    def as_it_was(tensor: Tensor) -> Tensor:
        found = live.get(next(paths))
        return tensor if found is None or tensor.requires_grad else found.clone()

    return map_tensors(as_it_was, (args, kwargs))
