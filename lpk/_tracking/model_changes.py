"""Copies of the model, and what has changed in it since a snapshot."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lpk import _torch
from lpk._isolation.model import TrackedModel
from lpk._path.step_record import ModelChanges, ModelSnapshot
from lpk._ranks import Ranks
from lpk._weights import Weights, distance, working_dtype

# For each parameter that is not tracked, its norm and its version: they show an edit without a copy of what may be
# most of the model.
Signatures = dict[str, tuple[float, int]]


def copies(parameters: Mapping[str, Tensor]) -> Weights:
    return {
        name: tensor.data.to(working_dtype(tensor.dtype), memory_format=torch.contiguous_format, copy=True)
        for name, tensor in parameters.items()
    }


class ModelWatcher:
    """Notices changes in the model. Buffers and frozen parameters matter to probes alone, and count only if `whole`.

    If the optimizer `has_wrapper`, each step starts from the weights that its update finds, which costs a comparison.
    """

    def __init__(self, model: TrackedModel, whole: bool, ranks: Ranks, has_wrapper: bool = False) -> None:
        self._model, self._whole, self._ranks, self._has_wrapper = model, whole, ranks, has_wrapper
        self._known: Signatures | None = self._signatures()

    def forget(self) -> None:
        """Take no change for an edit until `resume`: the model may be about to be restored from a checkpoint."""
        self._known = None

    def resume(self) -> None:
        if self._known is None:
            self._known = self._signatures()

    def snapshot(self) -> ModelSnapshot:
        return ModelSnapshot(copies(self._model.parameters), self._new_buffers({}), {})

    def _untracked(self) -> Weights:
        tracked, parameters = set(map(id, self._model.parameters.values())), self._model.tree().parameters
        return {
            name: parameter
            for (name, parameter), key in zip(parameters.items(), map(id, parameters.values()), strict=True)
            if key not in tracked and parameter.dtype.is_floating_point and (self._whole or parameter.requires_grad)
        }

    def _signatures(self) -> Signatures:
        if not (untracked := self._untracked()):
            return {}
        norms = _torch.norms([parameter.detach() for parameter in untracked.values()])
        found = zip(untracked.items(), torch.stack(norms).tolist(), strict=True)
        return {name: (norm, _torch.version(parameter)) for (name, parameter), norm in found}

    def _new_buffers(self, known: Weights) -> Weights:
        """Copies of the buffers that differ from those `known`. With several ranks, those of rank 0 stand for all."""
        if not self._whole or not (buffers := self._model.buffers()):
            return {}
        changed = {name: buffers[name].detach().clone() for name in differing(buffers, known)}
        return self._ranks.first(changed, self._model.device)

    def _edited(self, now: Signatures) -> list[str]:
        return [name for name, signature in now.items() if (self._known or {}).get(name, signature) != signature]

    def moved_by_wrapper(self, last: ModelSnapshot) -> Weights:
        """Copies of the tracked weights, if the optimizer's wrapper has moved them since the `last` step.

        SAM moves them and takes that back, which leaves only rounding and does not count.
        """
        if not self._has_wrapper:
            return {}
        size = torch.stack(_torch.norms(list(last.weights.values()))).norm()
        is_moved = distance(self._model.parameters, last.weights) > torch.finfo(size.dtype).eps * float(size)
        return copies(self._model.parameters) if is_moved else {}

    def changes(self, before: ModelSnapshot, weights: Weights, moved: Weights) -> tuple[ModelChanges, bool]:
        """How a step that ended at `weights` left the model, and whether a parameter was edited or `moved` before."""
        edited = self._edited(now := self._signatures())
        self._known, untracked = now, self._untracked() if edited and self._whole else {}
        values = {name: untracked[name].detach().clone() for name in edited if name in untracked}
        buffers = self._new_buffers(before.buffers)
        return ModelChanges(weights, buffers, before.joined, values | moved), bool(edited or moved)

    def has_changed(self, snapshot: ModelSnapshot) -> bool:
        """Whether the model differs from the `snapshot` of its last step."""
        buffers = self._model.buffers() if self._whole and self._ranks.rank == 0 else {}
        changed = self._edited(self._signatures()) or differing(self._model.parameters, snapshot.weights)
        return bool(changed or differing(buffers, snapshot.buffers))


def differing(tensors: Mapping[str, Tensor], known: Weights) -> list[str]:
    """The names of the `tensors` that are not equal to those `known`."""
    alike = [name for name, tensor in tensors.items() if name in known and tensor.shape == known[name].shape]
    answers = [_equal(tensors[name].detach().to(known[name].device), known[name]) for name in alike]
    same = dict(zip(alike, torch.stack(answers).tolist() if alike else [], strict=True))  # one transfer
    return [name for name in tensors if not same.get(name, False)]


def _equal(a: Tensor, b: Tensor) -> Tensor:
    if a.layout is torch.strided and b.layout is torch.strided:
        return (a == b).all()
    a, b = (tensor.to_sparse_coo().coalesce() for tensor in (a, b))
    return torch.tensor(torch.equal(a.indices(), b.indices()) and torch.equal(a.values(), b.values()), device=b.device)
