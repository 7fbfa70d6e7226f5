"""Per-sample gradients of recurrent layers and cells, as those of linear maps over the time steps.

torch runs a whole layer in one call, which hides the gradients of its gates. So the call is unrolled here, and autograd
is asked for those alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.forms.terms import Dense, Factors, Term
from lpk._gradients.rows.layouts import NO_OWNER, Rows, by_sample
from lpk._weights import working_dtype

# A cell takes the gates' parts due to the input and to h, and the state, [h] or [h, c]. It returns the next state.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (of_input + of_hidden).chunk(4, 1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * memory.tanh(), memory]


def _gru(of_input: Tensor, of_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return [torch.lerp(candidate, state[0], (update + hidden_update).sigmoid())]


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda of_input, of_hidden, state: [activation(of_input + of_hidden)]


_KINDS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _plain(torch.tanh), "rnn_relu": _plain(torch.relu)}
_LAYERS: dict[Any, Cell] = {getattr(torch, name): cell for name, cell in _KINDS.items()}
_CELLS: dict[Any, Cell] = {getattr(torch, f"{name}_cell"): cell for name, cell in _KINDS.items()}
RECURRENT = frozenset(_LAYERS | _CELLS)


@dataclass(frozen=True)
class _Layers:
    """The arguments of one call of a whole recurrent module, in torch's order."""

    data: Tensor
    present: Tensor | None  # which steps a packed input has: shape (time, sequences)
    state: Any
    weights: Sequence[Tensor]
    has_biases: bool
    count: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @staticmethod
    def of(args: Sequence[Any]) -> "_Layers":
        """Read (data, state, weights, ..., batch_first) or, if packed, (data, batch sizes, state, weights, ...)."""
        if not isinstance(args[3], list | tuple):
            return _Layers(args[0], None, *args[1:])
        present = torch.arange(int(args[1][0]), device="cpu") < args[1][:, None]
        return _Layers(args[0], present.to(args[0].device), *args[2:])

    def by_sequence(self, tensor: Tensor, fill: int = 0) -> Tensor:
        """Bring `tensor` from the layout of the input and the output to (sequences, time, ...)."""
        if self.present is None:
            return tensor if self.batch_first else tensor.transpose(0, 1)
        padded = tensor.new_full((*self.present.shape, *tensor.shape[1:]), fill)
        return padded.index_put((self.present.to(tensor.device),), tensor).transpose(0, 1)

    def as_given(self, tensor: Tensor) -> Tensor:
        """Bring `tensor` from (sequences, time, ...) back to the layout of the input and the output."""
        if self.present is None:
            return tensor if self.batch_first else tensor.transpose(0, 1)
        return tensor.transpose(0, 1)[self.present]

    def dropped(self, tensor: Tensor) -> Tensor:
        """Apply the dropout between layers, in the layout in which torch draws its mask."""
        if not self.training or not self.dropout:
            return tensor
        if self.present is None:
            return F.dropout(tensor.transpose(0, 1).contiguous(), self.dropout).transpose(0, 1)
        return self.by_sequence(F.dropout(self.as_given(tensor), self.dropout))


def draws_in_cudnn(function: Any, args: Sequence[Any]) -> bool:
    """Whether a call's dropout is drawn by cuDNN, which keeps its state to itself, so that it cannot be run again."""
    if function not in _LAYERS or not torch.backends.cudnn.is_acceptable(args[0]):
        return False
    layers = _Layers.of(args)
    return layers.training and layers.dropout > 0 and layers.count > 1


class _LinearMap:
    """A weight and a bias as a linear map, which keeps what went in and what came out at each use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias = weight, bias
        self._cast = weight.to(dtype), None if bias is None else bias.to(dtype)
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        self.inputs.append(tensor.detach())
        self.outputs.append(F.linear(tensor, *self._cast).requires_grad_())
        return self.outputs[-1]


class _Unrolled:
    """A recurrent call, run step by step. `results` are the call's, and `maps` the linear maps that led to them."""

    def __init__(self, function: Any, args: Sequence[Any], dtype: torch.dtype) -> None:
        self._dtype, self.maps = dtype, list[_LinearMap]()
        if function in _LAYERS:
            self.results = self._layers(_LAYERS[function], _Layers.of(args))
        else:
            self.results = self._cell(_CELLS[function], *args)

    def _map(self, weight: Tensor, bias: Tensor | None = None) -> _LinearMap:
        self.maps.append(_LinearMap(weight, bias, self._dtype))
        return self.maps[-1]

    def _listed(self, state: Any) -> list[Tensor]:
        return [part.to(self._dtype) for part in ([state] if isinstance(state, Tensor) else state)]

    def _cell(self, cell: Cell, data: Tensor, state: Any, *weights: Tensor) -> list[Tensor]:
        of_input, of_hidden, state = self._map(*weights[0::2]), self._map(*weights[1::2]), self._listed(state)
        return cell(of_input(data.to(self._dtype)), of_hidden(state[0]), state)

    def _layers(self, cell: Cell, layers: _Layers) -> list[Tensor]:
        directions, first_states = 1 + layers.bidirectional, self._listed(layers.state)
        each = len(layers.weights) // (layers.count * directions)
        sequences, last_states = layers.by_sequence(layers.data.to(self._dtype)), list[list[Tensor]]()
        for layer in range(layers.count):
            inputs, outputs = layers.dropped(sequences) if layer else sequences, []
            for direction in range(directions):
                number = layer * directions + direction
                weights, state = layers.weights[number * each :][:each], [part[number] for part in first_states]
                output, state = self._direction(cell, layers, weights, inputs, state, reverse=direction == 1)
                outputs.append(output)
                last_states.append(state)
            sequences = torch.cat(outputs, 2) if layers.bidirectional else outputs[0]
        return [layers.as_given(sequences), *map(torch.stack, zip(*last_states, strict=True))]

    def _direction(
        self, cell: Cell, layers: _Layers, weights: Sequence[Tensor], inputs: Tensor, state: list[Tensor], reverse: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Run one layer one way. `weights` are the input's and the state's, then any biases, then any projection."""
        end = 4 if layers.has_biases else 2
        of_input, of_hidden = self._map(*weights[0:end:2]), self._map(*weights[1:end:2])
        of_inputs = of_input(inputs).unbind(1)
        projection, hidden = self._map(weights[end]) if len(weights) > end else None, {}
        for time in range(len(of_inputs))[:: -1 if reverse else 1]:
            new = cell(of_inputs[time], of_hidden(state[0]), state)
            if projection is not None:
                new[0] = projection(new[0])
            if layers.present is not None:
                new = [torch.where(layers.present[time, :, None], *pair) for pair in zip(new, state, strict=True)]
            hidden[time], state = new[0], new
        if reverse:
            of_hidden.inputs.reverse()
            of_hidden.outputs.reverse()
        if cell is not _gru:  # the other cells add both parts of the gates, so one gradient serves both maps
            of_input.outputs = of_hidden.outputs
        return torch.stack([hidden[time] for time in sorted(hidden)], 1), state


def recurrent_weights(function: Any, args: Sequence[Any], place: int, grad: Tensor, rows: Rows) -> dict[int, Term]:
    """Return terms by `id` of weight and bias, for `grad` at result `place`; none if a sequence has several owners."""
    if not rows.before(grad.ndim - 1):
        return {}
    steps = rows.places(grad.shape[:-1])
    if function in _CELLS:
        steps = steps[:, None]
    else:
        steps = steps.T if place else _Layers.of(args).by_sequence(steps, NO_OWNER)
    places = steps.amax(1)
    if not ((steps == places[:, None]) | (steps == NO_OWNER)).all():
        return {}
    with torch.enable_grad():
        unrolled = _Unrolled(function, args, dtype := working_dtype(grad.dtype))
    if function is torch.lstm_cell and place == 0 and grad.is_cpu:
        # There h is made from the c that is returned, so what h sends on to c is counted when it arrives at c.
        unrolled.results[1].register_hook(torch.zeros_like)
    uses = {id(linear.outputs): linear.outputs for linear in unrolled.maps}
    outputs = [output for own in uses.values() for output in own]
    found = iter(torch.autograd.grad(unrolled.results[place], outputs, grad.to(dtype), materialize_grads=True))
    grads = [_over_time([next(found) for _ in own]) for own in uses.values()]
    grouped = by_sample(places, rows.size, *grads, *(_over_time(linear.inputs) for linear in unrolled.maps))
    lefts, rights = dict(zip(uses, grouped, strict=False)), grouped[len(uses) :]
    sums: dict[int, Term] = {}
    terms: dict[int, Term] = {}
    for linear, right in zip(unrolled.maps, rights, strict=True):
        left = lefts[key := id(linear.outputs)]
        terms[id(linear.weight)] = Factors(left, right, left.shape[2])
        if linear.bias is not None:
            terms[id(linear.bias)] = sums[key] = sums[key] if key in sums else Dense(left.sum(1))
    return terms


def _over_time(uses: list[Tensor]) -> Tensor:
    return uses[0] if len(uses) == 1 else torch.stack(uses, 1)
