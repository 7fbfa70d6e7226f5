"""Which parameters make up a model's output layer: those of the last calls before the loss."""

from collections.abc import Sequence

import torch
from torch import nn

from lpk._data.batches import Batch
from lpk._errors import is_out_of_memory
from lpk._gradients.layers.registry import KINDS
from lpk._gradients.rows.graph import Graph
from lpk._gradients.self_check import TracedPass
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.tracer import CallTracer
from lpk._isolation.model import IsolatedModel
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import ModelValues
from lpk._weights import Weights

_FEW = 13


def output_parameters(sandbox: Sandbox, batches: Sequence[Batch], at: ModelValues) -> list[str]:
    """The names of the output layer's parameters. Frozen layers are traced too, or a hidden one would seem the last."""
    tracked = set(map(id, sandbox.model.parameters.values()))
    frozen: Weights = {
        name: parameter
        for name, parameter in sandbox.model.module.named_parameters()
        if id(parameter) not in tracked and type(parameter) is nn.Parameter and parameter.is_floating_point()
    }
    whole = sandbox.with_parameters(frozen) if frozen else sandbox

    def found(model: IsolatedModel) -> list[str]:
        return sorted({name for batch in batches for name in _in_last_calls(model, batch.few(_FEW))})

    try:
        names = whole.run(found, at)
    except Exception as error:  # frozen layers may do what autograd forbids, and then cannot be traced
        if whole is sandbox or is_out_of_memory(error):
            raise
        return []
    # A temperature after a frozen layer says nothing of which samples are alike, and must not pass for that layer.
    trained = [sandbox.model.parameters[name] for name in names if name in sandbox.model.parameters]
    if len(trained) < len(names) and all(parameter.numel() == 1 for parameter in trained):
        return [name for name in names if name in frozen]
    return names


def _in_last_calls(model: IsolatedModel, batch: Batch) -> set[str]:
    """The parameters of the calls whose output no layer takes in. A bias or a temperature is no layer of its own."""
    traced = TracedPass(CallTracer(model, shared=()), model, batch)
    graph = traced.ownership.graph
    calls = {output: call for output, call in traced.calls.items() if output.edge.node in graph.inputs}
    # By node of the graph: the parameters that it uses, and whether it is a layer.
    uses = {output.edge.node: (set(output.key.parameters), _is_layer(call)) for output, call in calls.items()}
    seen = {name for names, _ in uses.values() for name in names}
    untraced = {id(parameter): name for name, parameter in model.parameters.items() if name not in seen}
    for node, inputs in graph.inputs.items():  # such as a custom autograd function
        leaves = [getattr(earlier, "variable", None) for earlier, _ in inputs]
        if own := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and id(leaf) in untraced]:
            uses[node] = {untraced[id(leaf)] for leaf in own}, any(leaf.ndim > 1 for leaf in own)

    layers = [node for node, (_, is_layer) in uses.items() if is_layer]
    hidden = Graph(earlier for node in layers for earlier, _ in graph.inputs[node]).inputs
    last = {name for node, (names, _) in uses.items() if node not in hidden for name in names}
    last -= {name for node, (names, _) in uses.items() if node in hidden for name in names}  # as in a penalty
    return last.union(*(uses[node][0] for node in layers if node not in hidden))  # even where they are tied


def _is_layer(call: LayerCall) -> bool:
    kind, has_matrix = KINDS.get(call.function), any(source.tensor.ndim > 1 for source in call.sources.values())
    return kind == "matrix_product" or has_matrix and kind not in ("elementwise", "broadcast")
