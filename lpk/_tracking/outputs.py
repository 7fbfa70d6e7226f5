"""What the model returned in a live pass, and the last resort for shares: pulling its rows back one by one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk._gradients.isolation import Sandbox
from lpk._gradients.rows import Rows
from lpk._gradients.sources import stack_samples
from lpk._gradients.terms import Term


@dataclass(eq=False)
class Output:
    """A copy of what an outermost module returned, and the gradients that arrived there, by path.

    Each gradient comes with its rows and its node's place in the forward pass.
    """

    module: str
    value: Any
    serial: int
    gradients: dict[Any, tuple[Tensor, Rows, int]] = field(default_factory=dict)


@dataclass(eq=False)
class Inflow:
    """The part of an output's gradient that came through later outputs, and so has been pulled back already."""

    total: Tensor | None = None


def pull_back_rows(
    sandbox: Sandbox,
    names: list[str],
    edge: GradientEdge,
    grad: Tensor,
    rows: Rows,
    earlier: list[tuple[GradientEdge, Inflow]],
) -> Iterator[tuple[str, Term]]:
    """One backward pass through the live graph for each sample: exact, and slow."""
    inputs: list[Any] = [*(sandbox.parameters[name] for name in names), *(edge for edge, _ in earlier)]
    shape = edge.node._input_metadata[edge.output_nr].shape
    samples = []
    with sandbox.shielded():
        for sample in range(rows.size):
            own = rows.only(grad, sample).reshape(shape)
            grads = torch.autograd.grad([edge], inputs, [own], retain_graph=True, allow_unused=True)
            if all(found is None for found in grads[: len(names)]):
                return
            samples.append(grads[: len(names)])
            for (_, inflow), found in zip(earlier, grads[len(names) :], strict=True):
                if found is not None:
                    inflow.total = found if inflow.total is None else inflow.total + found
    for name, column in zip(names, zip(*samples, strict=True), strict=True):
        if column[0] is not None:
            yield name, stack_samples(column)
