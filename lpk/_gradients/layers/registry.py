"""Layer rules: closed forms for each sample's gradient with respect to one argument of one torch function.

To add a layer, write a file in this folder that calls `register`, as `norms.py` does; it is imported automatically.
A rule runs when its argument is a parameter, or was computed from parameters alone. It only reads what it gets:

- `arguments` has the call's arguments by name. Those left to their defaults are missing for a function written in C++,
  such as `F.linear`, and present for one written in Python, such as `F.layer_norm`. So read options with `get`.
- `grad` is the loss's gradient at the call's one output, and has its shape. All floats are float32 or wider.
- `rows` says which parts of the output belong to each of `rows.size` samples, which need not be along the first axis.
  `rows.before(axis)` checks that earlier axes tell them apart. Then `rows.positions(tensor, width)` regroups a tensor
  with the same leading axes as (samples, positions, width), and `rows.split(tensor)` as (samples, *its axes).

A rule returns a `Term` of `forms/terms.py`: `Dense` for the gradients themselves, `Factors` for sums of outer products,
or a `Stack` of terms for a stack of matrices. `summed_to` and `outer_products` make the first two. For a call that it
does not cover, a rule returns None, and autograd then gives the gradients, a sample at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lpk._gradients.forms.terms import Factors, Term
from lpk._gradients.rows.layouts import Rows

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments, Tensor, Rows], Term | None]
# "by_token": each line along the output's last axis is one token's, so `tokens=True` can divide the shares by line.
# "matrix_product": as "by_token", and in the search for the output layer it is a layer even if its weight is a vector.
# "elementwise": as "by_token", and it is no layer even if its parameter is a matrix.
# "broadcast": as "elementwise", and it puts a parameter on every row of a batch without taking any data.
Kind = Literal["by_token", "matrix_product", "elementwise", "broadcast"]


@dataclass(frozen=True)
class FunctionRules:
    """The names of a function's positional arguments, and a rule for each that may be a parameter."""

    positional: Sequence[str]
    by_argument: Mapping[str, Rule]


RULES: dict[Any, FunctionRules] = {}
KINDS: dict[Any, Kind] = {}


def register(functions: list[Any], positional: str, kind: Kind | None = None, **by_argument: Rule) -> None:
    """Give `functions` a rule for each argument that a keyword names. Their other arguments are left to autograd.

    `positional` names the arguments in order, as torch does: "input weight bias". Most functions need no `kind`.
    """
    if by_argument:
        RULES.update(dict.fromkeys(functions, FunctionRules(positional.split(), by_argument)))
    if kind:
        KINDS.update(dict.fromkeys(functions, kind))


def spellings(*names: str) -> list[Any]:
    """Return the functions of `torch` and the methods of `Tensor` that have these names."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def outer_products(left: Tensor, right: Tensor, rows: Rows) -> Term | None:
    """Return each sample's sum of left right^T over its rows, from shapes (..., height) and (..., columns)."""
    if left.ndim != right.ndim or not rows.before(left.ndim - 1):
        return None
    left, right = (rows.positions(factor.to_dense(), factor.shape[-1]) for factor in (left, right))
    return Factors(left, right, left.shape[-1])


def summed_to(grad: Tensor, shape: Sequence[int], rows: Rows) -> Term | None:
    """Sum `grad` over the axes along which a tensor of `shape` was broadcast, keeping samples apart."""
    return rows.sums(grad, (1,) * (grad.ndim - len(shape)) + tuple(shape))


def added(name: str, coefficient: str = "", sign: int = 1) -> Rule:
    """Return the rule for an argument `name` that is added to the output, times `sign` and argument `coefficient`."""

    def rule(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
        term, factor = summed_to(grad, arguments[name].shape, rows), sign * arguments.get(coefficient, 1)
        return term if term is None or factor == 1 else term.scaled(grad.new_full((len(term),), factor))

    return rule


def per_channel(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    """Sum each sample's `grad` over all axes but the second: the rule for a bias with an entry for each channel."""
    if grad.shape[1:2] != (arguments["bias"] if arguments.get("bias") is not None else arguments["weight"]).shape:
        return None
    return summed_to(grad, (grad.shape[1],) + (1,) * (grad.ndim - 2), rows)
