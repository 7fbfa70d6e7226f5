"""The shares of a head that the loop has fused with its loss, as TRL's trainers do to avoid forming the logits.

No call shows what such a kernel does with its weights. But `loss_fn` runs the same head unfused, and the weight that
the loop gave each sample is measured at the head's input. So the head is run through `loss_fn`, under those weights.
The check of each step's gradient then compares the sum of these shares with what the kernel gave.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.self_check import CallGradient, TracedPass
from lpk._gradients.tracing.tracer import CallTracer
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._tracking.capture.own_loss import LiveOutputs


def parameters_after(outputs: Collection[TracedOutput], graph: Graph, model: TrackedModel) -> set[str]:
    """The parameters that the backward pass through `graph` reaches without going through any of the `outputs`."""
    before, used = {output.edge.node for output in outputs}, set[Any]()
    for node, inputs in graph.inputs.items():
        (before if node in before else used).update(earlier for earlier, _ in inputs)
    leaves = {id(node.variable) for node in used if hasattr(node, "variable")}
    return {name for name, parameter in model.parameters.items() if id(parameter) in leaves}


def head_calls(
    live: LiveOutputs, weights: Tensor, seen: Collection[OutputKey]
) -> tuple[TrackedModel, list[CallGradient]]:
    """The calls that `loss_fn` makes after the `live` outputs, with their gradients under the samples' `weights`.

    Calls like those that the live pass was `seen` to make are left out. The model that made them is returned too.
    """

    def trace(model: IsolatedModel) -> tuple[TrackedModel, list[CallGradient]]:
        def weighted(module: object, data: object) -> Tensor:
            return (losses := model.loss_fn(module, data)) * weights.to(losses)

        scaled = IsolatedModel(model.module, model.parameters, weighted)
        with live.standing_in(model):
            traced = TracedPass(CallTracer(model, live.batch.choices.shared), scaled, live.batch.batch.to(model.device))
        return model, traced.arrived(without=seen)

    return live.run(trace)
