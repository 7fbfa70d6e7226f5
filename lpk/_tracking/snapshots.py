"""Copies of the model from step to step, and what changed between them."""

from typing import Any

import torch
from torch import Tensor

from lpk._gradients.gradients import Weights, working_dtype
from lpk._gradients.isolation import Sandbox
from lpk._path.step import Changes
from lpk._ranks import Ranks


def _copies(tensors: Weights) -> Weights:
    return {
        name: tensor.detach().to(working_dtype(tensor.dtype), memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


class Snapshots:
    """Buffers and untracked parameters are followed only if `whole`; they matter to probes alone."""

    def __init__(self, sandbox: Sandbox, whole: bool, ranks: Ranks) -> None:
        self._sandbox, self._whole, self._ranks = sandbox, whole, ranks
        self._joined: Weights = {}
        self._signatures: dict[str, tuple[float, int]] = {}
        self.weights = _copies(sandbox.parameters)
        self.buffers: Weights = {}
        if whole:
            self.buffers = self._changed_buffers()
        self._find_untracked()

    def _find_untracked(self) -> None:
        named = self._sandbox.model.named_parameters() if self._whole else ()
        self._untracked = {n: p for n, p in named if n not in self._sandbox.parameters and p.is_floating_point()}
        self._signatures = self._sign() | self._signatures

    def _sign(self) -> dict[str, tuple[float, int]]:
        """Norms notice an edit without a copy of what may be most of the model."""
        if not self._untracked:
            return {}
        norms = torch._foreach_norm([parameter.detach() for parameter in self._untracked.values()])
        found = zip(self._untracked.items(), torch.stack([norm.double() for norm in norms]).tolist(), strict=True)
        return {name: (norm, parameter._version) for (name, parameter), norm in found}

    def join(self, parameters: dict[str, Tensor]) -> None:
        """Follow these parameters too; the sandbox has them already."""
        self._joined |= _copies(parameters)
        self.weights = self.weights | {name: self._joined[name] for name in parameters}
        self._find_untracked()

    def _changed_buffers(self) -> Weights:
        """Under DistributedDataParallel, rank 0's buffers stand for all."""
        buffers = self._sandbox.buffers()
        alike = [
            name for name, buffer in buffers.items() if name in self.buffers and _same_form(buffer, self.buffers[name])
        ]
        same = torch.stack([(buffers[name] == self.buffers[name]).all() for name in alike]).tolist() if alike else []
        unchanged = {name for name, is_same in zip(alike, same, strict=True) if is_same}
        changed = {name: buffer.detach().clone() for name, buffer in buffers.items() if name not in unchanged}
        return self._ranks.first(changed, self._sandbox.device) if buffers else changed

    def take(self) -> Changes:
        self.weights = _copies(self._sandbox.parameters)
        joined, self._joined = self._joined, {}
        if not self._whole:
            return Changes(self.weights, {}, joined, {})
        buffers, earlier, self._signatures = self._changed_buffers(), self._signatures, self._sign()
        self.buffers = self.buffers | buffers
        edited = {n: p.detach().clone() for n, p in self._untracked.items() if earlier[n] != self._signatures[n]}
        return Changes(self.weights, buffers, joined, edited)

    def state(self) -> dict[str, Any]:
        return {"weights": self.weights, "buffers": self.buffers, "joined": self._joined}

    def restore(self, state: dict[str, Any]) -> None:
        self.weights, self.buffers, self._joined = state["weights"], state["buffers"], state["joined"]
        self._signatures = {}

    def resume(self) -> None:
        """The model may be restored after the tracker, so untracked parameters are looked at only when it runs."""
        if self._untracked and not self._signatures:
            self._signatures = self._sign()


def _same_form(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.device == b.device
