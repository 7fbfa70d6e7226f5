"""Evidence by which a recording knows its model again: the parameters' shapes, and one call with its result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lpk._errors import LPKError
from lpk._gradients.batches import Batch, map_tensors, tensors
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import rounding_tolerance
from lpk._gradients.interception import Interceptor
from lpk._gradients.isolation import Sandbox
from lpk._plain import stored, to_plain


@stored
@dataclass(frozen=True)
class Witness:
    """Shapes alone cannot tell a tanh network from a ReLU one."""

    module: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Tensor]


class _LastCall(Interceptor):
    """The last module call that can be stored, which is the outermost where there is one."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._names = sandbox.module_names
        self.found: tuple[str, Any, Any] | None = None

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if id(module) in self._names:
            try:
                to_plain([args, kwargs], lambda tensor: tensor)
            except TypeError:
                return
            self.found = self._names[id(module)], args, kwargs


def _run(sandbox: Sandbox, module: str, args: Any, kwargs: Any) -> list[Tensor]:
    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
    return [
        t.detach().flatten()[:4096] for t in tensors(sandbox.modules[module](*args, **kwargs)) if t.is_floating_point()
    ]


def take_witness(engine: Engine, batch: Batch) -> Witness | None:
    """Call it in an isolated sandbox."""
    recorder = _LastCall(engine.sandbox)
    recorder.attach()
    try:
        engine.losses(batch if batch.stacked_form() is None else batch.take(range(min(2, batch.size))))
    finally:
        recorder.detach()
    if recorder.found is None:
        return None
    module, args, kwargs = recorder.found
    return Witness(module, list(args), kwargs, _run(engine.sandbox, module, args, kwargs))


def require_same_function(sandbox: Sandbox, witness: Witness | None, epsilon: float) -> None:
    """Call it in an isolated sandbox, at the recording's first weights."""
    if witness is None:
        return
    refusal = "The model computes something else than the recorded one at the same weights; pass the same architecture."
    try:
        outputs = _run(sandbox, witness.module, witness.args, witness.kwargs)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LPKError(refusal) from error
    tolerance = max(1e-3, 4 * rounding_tolerance(epsilon))  # it may be another machine's arithmetic
    if [t.shape for t in outputs] != [t.shape for t in witness.outputs] or any(
        torch.dist(found, expected) > tolerance * expected.norm()
        for found, expected in zip(outputs, witness.outputs, strict=True)
    ):
        raise LPKError(refusal)
