"""Running recorded steps again, on a twin of the model and with optimizers of its own."""

import itertools
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn, map_tensors, require_losses
from lpk._errors import LPKError
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import autocast
from lpk._isolation.randomness import set_random_state, without_drawing
from lpk._isolation.replaced_calls import replaced_calls
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.tripwire import refers_to_original
from lpk._isolation.twin import SMALL_TENSOR_BYTES, Twin
from lpk._isolation.values import ModelValues
from lpk._recording.additions import LaterParts
from lpk._recording.batch_step import BatchStep, Checkpoint, Clip, NotRepeatable, RecordedPass
from lpk._recording.digests import buffer_digests
from lpk._recording.module_floats import set_floats
from lpk._recording.reader import RecordingReader
from lpk._recording.stored_batch import restored
from lpk._recording.stored_optimizers import rebuilt, set_groups, states_of
from lpk._samples.cutting import blaming_loss_fn
from lpk._torch import patches
from lpk._torch.precision import Precision
from lpk._weights import Weights

# Gets a pass's batch and its ids, just before the pass.
Announce = Callable[[Any, Tensor], None]


class Rerun:
    """Runs recorded steps on `module`, a twin that shares only the frozen weights of `model`. Use it within `isolated`.

    `kinds` and `optimizer` are as for `rebuilt`, and `first` is any step of the recording. What a checkpoint lacks is
    taken from the `reader`'s start, and without one from `model`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        penalty: Any,
        kinds: list[str],
        optimizer: Any,
        first: BatchStep,
        reader: RecordingReader | None = None,
    ) -> None:
        self._twin = twin = Twin(model, SMALL_TENSOR_BYTES)
        self.module, self.loss_fn, self.penalty = twin.model, self.adopted(loss_fn), penalty and self.adopted(penalty)
        self.parameters: Weights = {n: p for n, p in self.module.named_parameters() if twin.original_of(p) is not p}
        self._model = TrackedModel(self.module, self.parameters)
        self._sandbox = Sandbox(self._model, self.loss_fn)
        self.device, self._names = self._model.device, {id(p): name for name, p in self.parameters.items()}
        trained = [[self.parameters[name] for group in own for name in group["params"]] for own in first.groups]
        self.optimizers = rebuilt(kinds, optimizer, trained)
        self._own: set[str] = set()  # the parameters that no longer share their memory
        self._states: dict[str, dict[str, Any]] = {}  # of the parameters that are in no optimizer yet
        self._initial = ModelValues(reader.start["untracked"], reader.start["buffers"]) if reader else ModelValues()
        self._later_parts = LaterParts(self.module, reader.additions if reader else {})
        self._counters = [(vars(own), _counters_of(own)) for own in self.module.modules()]
        self.set_buffers(self._model.buffers())

    def adopted(self, function: Any) -> Any:
        """A `function` of the user's, made to work on `module`. Refuses one that holds the model itself."""
        if not callable(function):
            raise LPKError(f"Expected a function of the model, and got a {type(function).__name__}.")
        if refers_to_original(self._twin, function):
            raise NotRepeatable(
                f"{getattr(function, '__name__', 'A function')}, or a hook, refers to the model itself, as by a "
                "closure, so it cannot be run on another. Let it use only the model that it is called with."
            )
        return self._twin.redirected(function)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The block in which steps are run: with gradients, at training's precision, and using no random numbers."""
        with (
            without_drawing(self.device),
            torch.enable_grad(),
            patches.direct_checkpoints,
            Precision.of(self.device).set(full=False),
            autocast(self.device, None),
        ):
            yield

    # The state.

    def _share(self, weights: Weights) -> None:
        """Take these values without a copy, until they are trained."""
        for name in weights.keys() & self.parameters.keys():
            self.parameters[name].data = weights[name].detach().to(self.parameters[name])
            self._own.discard(name)

    def buffers(self) -> Weights:
        return {name: buffer.detach().clone() for name, buffer in self._model.buffers().items()}

    def buffer_digests(self, names: Container[str]) -> dict[str, Tensor]:
        return buffer_digests({name: buffer for name, buffer in self._model.buffers().items() if name in names})

    def set_buffers(self, buffers: Weights) -> None:
        for name, slots, key in self._model.tree().buffer_slots:
            slots[key] = buffers.get(name, slots[key]).detach().to(slots[key].device, copy=True)

    def load(self, checkpoint: Checkpoint) -> None:
        """Go to `checkpoint`, and undo any counting that earlier passes did in the modules' attributes."""
        self._later_parts.show_as_at(math.inf)
        self._share(self._initial.weights | checkpoint.weights)
        self._own_copies(checkpoint.weights)
        self.set_buffers(self._initial.buffers | checkpoint.buffers)
        for attributes, counters in self._counters:
            attributes.update(counters)
        self._states = map_tensors(torch.clone, checkpoint.states)
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def gradient(self) -> Weights:
        return {name: p.grad.to_dense() for name, p in self.parameters.items() if p.grad is not None}

    def _own_copies(self, names: Any) -> None:
        for name in set(names) - self._own:
            self.parameters[name].data = self.parameters[name].detach().clone()
            self._own.add(name)

    def checkpoint(self) -> Checkpoint:
        weights = {name: self.parameters[name].detach().clone() for name in self.parameters if name in self._own}
        waiting = map_tensors(torch.clone, self._states)
        return Checkpoint(weights, self.buffers(), waiting | states_of(self.optimizers, self._names))

    # A step.

    def prepare(self, step: BatchStep) -> Weights:
        """Set the model's parts and the optimizers as they were, and clear the gradients. Returns what is trained."""
        self._later_parts.show_as_at(step.number)
        trained = {name: self.parameters[name] for name in step.trained}
        self._own_copies(trained)
        for name, parameter in self.parameters.items():
            parameter.requires_grad, parameter.grad = name in trained, None
        for optimizer, groups in zip(self.optimizers, step.groups, strict=True):
            set_groups(optimizer, groups, trained)
            for group in groups:
                for name in self._states.keys() & group["params"]:
                    optimizer.state[trained[name]] = _placed(self._states.pop(name), group, self.device)
        return trained

    def losses(self, one: RecordedPass, announce: Announce | None = None) -> Tensor:
        """Run the forward pass of `one`, and return its losses."""
        in_eval, data = set(one.in_eval), self._sandbox.placed(restored(one.batch, self.device))
        for name, module in self.module.named_modules():
            vars(module)["training"] = name not in in_eval
        set_floats(self.module, one.floats)
        set_random_state(one.random_state, self.device)
        if announce is not None:
            announce(data, one.ids)
        drawing = {name for name, state in one.module_states if state is not None}
        starts = [(name, partial(self._from_state, state)) for name, state in one.module_states if name in drawing]
        dtype = vars(torch)[one.autocast] if one.autocast else None
        with blaming_loss_fn("a recorded batch"), replaced_calls(self.module, starts), autocast(self.device, dtype):
            losses = self.loss_fn(self.module, data)
        return require_losses(losses, len(one.ids))

    def _from_state(self, state: list[Tensor] | None, forward: Any, args: Any, kwargs: Any) -> Any:
        set_random_state(state or [], self.device)
        return forward(*args, **kwargs)

    def backward(self, step: BatchStep, kept: Tensor | None = None, announce: Announce | None = None) -> Tensor:
        """Run the passes of `step`, leaving the gradient before clipping, and return the losses that were trained.

        `kept` has a factor for each sample's loss.
        """
        trained = list(self.prepare(step).values())
        first = self.buffers() if step.passes[-1].rank else {}
        left, found = first, []
        for rank, passes in itertools.groupby(step.passes, lambda one: one.rank):
            if rank:  # each rank begins with the buffers of rank 0, and those are the ones that stand
                self.set_buffers(first)
            for one in passes:
                if not len(one.weights):
                    self.losses(one)
                    continue
                losses = self.losses(one, announce)
                found.append(losses.detach())
                if not losses.requires_grad:
                    raise NotRepeatable("loss_fn's result does not depend on the model that it was called with.")
                weights = (one.weights if kept is None else one.weights * kept[one.ids]).to(losses)
                if step.penalty and one is step.passes[-1]:
                    ((losses * weights).sum() + step.penalty * self.penalty(self.module)).backward(inputs=trained)
                else:
                    losses.backward(weights, inputs=trained)
            left = self.buffers() if first and not rank else left
        if first:
            self.set_buffers(left)
        for name in step.with_gradient:
            if (parameter := self.parameters[name]).grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for parameter in trained if step.scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(step.scale)
        return torch.cat(found).cpu()

    def clip(self, clip: Clip) -> None:
        parameters = [self.parameters[name] for name in clip.names]
        if clip.order is None:
            nn.utils.clip_grad_value_(parameters, clip.limit)
        else:
            nn.utils.clip_grad_norm_(parameters, clip.limit, clip.order)

    def update(self, step: BatchStep) -> None:
        """Step the optimizers on the clipped gradient."""
        for number in step.stepped:
            self.optimizers[number].step()

    def step(self, step: BatchStep, kept: Tensor | None = None) -> None:
        """Run a whole step, with `kept` as for `backward`."""
        self.backward(step, kept)
        for clip in step.clips:
            self.clip(clip)
        self.update(step)


def _counters_of(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if type(value) in (bool, int)}


def _placed(state: dict[str, Any], group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """An optimizer's `state` on `device`. torch counts steps on the CPU, except if fused or capturable."""
    counting = device if group.get("fused") or group.get("capturable") else "cpu"
    return {k: v.to(counting if k == "step" else device) if isinstance(v, Tensor) else v for k, v in state.items()}
