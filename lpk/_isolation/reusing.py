"""Using one twin for pass after pass, for as long as it is what a new one would be."""

from collections.abc import Collection
from functools import partial

import numpy as np
from torch import Tensor, nn

from lpk import _torch
from lpk._data.batches import LossFn
from lpk._isolation.contents import Contents
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.placement import Placement
from lpk._isolation.tripwire import TouchedOriginalModel
from lpk._isolation.twin import GENERATORS, Twin, containers_of
from lpk._isolation.values import ModelValues, ValueSetter

# Lightning sets this attribute around each of a module's hooks, so it is never the same for long.
RUNNING_HOOK = "_current_fx_name"


class ModelState:
    """The Python state of `model` as it is now: every attribute that a twin copies.

    `tensors` are all those among the attributes. Their values are no part of the state.
    """

    def __init__(self, model: TrackedModel) -> None:
        twin = Twin(model.module, 0).retire_when_dropped()  # only to list the parts
        self._model, self._parameters = model, model.parameters
        self._modules = [part for part in twin.originals if isinstance(part, nn.Module)]
        self._classes = [*map(type, self._modules)]
        self._modes, self._hooks = (
            [(vars(module), name, vars(module)[name]) for module in self._modules if name in vars(module)]
            for name in ("training", RUNNING_HOOK)
        )
        attributes = [vars(part) for part in twin.originals if isinstance(part, nn.Parameter)]
        self._contents = Contents([model.parameters, *containers_of(twin.originals), *attributes])
        self.tensors = [*{id(item): item for item in self._contents.items if isinstance(item, Tensor)}.values()]

    def is_present(self, in_any_mode: bool = False) -> bool:
        """Whether the model is in this state now. With `in_any_mode`, `train()` and `eval()` make no difference."""
        if self._model.parameters is not self._parameters or [*map(type, self._modules)] != self._classes:
            return False
        if not (differences := self._contents.differences()):
            return True
        ignored = self._hooks + self._modes if in_any_mode else self._hooks
        return differences == sum(attributes.get(name) is not value for attributes, name, value in ignored)


class ReusedTwin:
    """A `twin` of `model`, for the passes of a sandbox. Raises TouchedOriginalModel if it cannot serve."""

    def __init__(self, model: TrackedModel, twin: Twin, loss_fn: LossFn, placement: Placement, widens: bool) -> None:
        self.twin, self._widens = twin, widens
        if not all(id(parameter) in twin.copies for parameter in model.parameters.values()):
            raise TouchedOriginalModel  # `loss_fn` can reach a parameter outside the model only by a closure
        parameters = {name: twin.copies[id(parameter)] for name, parameter in model.parameters.items()}
        self._isolated = partial(IsolatedModel, twin.model, parameters, placement.around(twin.redirected(loss_fn)))
        copies = [twin.copies[id(part)] for part in twin.originals]
        self._parameters = [part for part in copies if isinstance(part, nn.Parameter)]
        pairs = zip(copies, twin.originals, strict=True)
        self._plain = [(own, part) for own, part in pairs if isinstance(part, Tensor) and type(own) is not nn.Parameter]
        # A change inside these would go unnoticed.
        self._is_watchable = not any(isinstance(part, (np.ndarray, *GENERATORS)) for part in copies) and all(
            type(own) is Tensor and not own.is_sparse for own, _ in self._plain
        )
        self._contents = Contents([*containers_of(copies), *map(vars, self._parameters)])
        self._setters: dict[tuple[int, ...], ValueSetter] = {}

    def prepare(self, at: ModelValues, training: Collection[nn.Module]) -> IsolatedModel:
        """Return the twin with the values `at`, and with the copies of the modules in `training` in that mode."""
        isolated = self._isolated()
        if (modes := (*map(id, training),)) not in self._setters:
            self._setters[modes] = ValueSetter(isolated, self.twin.original_of, training, self._widens)
        self._setter = self._setters[modes]
        self._setter.set(at)
        for own, original in self._plain if self._is_watchable else ():
            own.data = original.data.clone()
        self._contents.note_items()
        return isolated

    def finish(self) -> bool:
        """Return whether the last pass has left the twin fit for another, and if so let go of that pass's values."""
        is_fit = self._is_watchable and not self._contents.differences() and not _torch.have_hooks(self._parameters)
        if is_fit:
            self._setter.unset()
            for own, original in self._plain:
                own.data = original.data
            self._contents.note_items()
        return is_fit
