"""An optimizer's kind, settings and state as plain values, and an optimizer that is made again from those."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lpk._data.batches import map_tensors
from lpk._errors import LPKError
from lpk._recording.batch_step import NotRepeatable
from lpk._storage.plain import to_plain

# What schedulers and gradient scalers attach to an optimizer.
_ATTACHED = ("step", "grad_scale", "found_inf")


def kind_of(optimizer: Optimizer) -> str:
    """The name under which an optimizer's class is recorded, such as "torch.optim.SGD"."""
    kind = type(optimizer)
    return f"{'torch.optim' if getattr(torch.optim, kind.__name__, None) is kind else kind.__module__}.{kind.__name__}"


def _is_plain(value: Any) -> bool:
    try:
        to_plain(value, lambda tensor: None)
    except TypeError:
        return False
    return True


def groups_of(optimizer: Optimizer, names: Mapping[int, str]) -> list[dict[str, Any]]:
    """The plain settings of each group, with its parameters' `names`. Others are left to the optimizer given again."""
    return [
        {key: to_plain(value) for key, value in group.items() if key != "params" and _is_plain(value)}
        | {"params": [names[id(parameter)] for parameter in group["params"] if parameter.requires_grad]}
        for group in optimizer.param_groups
    ]


def states_of(optimizers: Sequence[Optimizer], names: Mapping[int, str]) -> dict[str, dict[str, Any]]:
    """Copies of the optimizers' states, on their devices, under the `names` that the parameters' `id`s have."""
    states = {names[id(p)]: state for own in optimizers for p, state in own.state.items() if id(p) in names}
    if not _is_plain(states):
        raise NotRepeatable("The optimizer's state holds more than tensors, numbers and text, so it cannot be stored.")
    return map_tensors(lambda tensor: tensor.detach().clone(), states)


def rebuilt(kinds: list[str], given: Any, parameters: list[list[Tensor]]) -> list[Optimizer]:
    """New optimizers of these `kinds`, each on its `parameters`, without state or hooks.

    `given` has, for each that is not torch's, an instance or a function of the parameters; or one for each kind.
    """
    given = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    foreign = [number for number, kind in enumerate(kinds) if not kind.startswith("torch.optim.")]
    if len(given) not in (len(foreign), len(kinds)):
        raise LPKError(
            f"The recording was made with {' and '.join(kinds)}, and {len(given)} optimizers were given. Pass each "
            "that is not torch's own as optimizer=: an instance, its class, or a function of the parameters."
        )
    makers = dict(zip(foreign if len(given) < len(kinds) else range(len(kinds)), given, strict=True))
    optimizers = []
    for number, (kind, own) in enumerate(zip(kinds, parameters, strict=True)):
        name = kind.rpartition(".")[2]
        maker: Any = makers.get(number, getattr(torch.optim, name, None))
        is_maker = isinstance(maker, type) and issubclass(maker, Optimizer) or number in makers and callable(maker)
        made = maker([{"params": own}]) if is_maker else maker
        if not isinstance(made, Optimizer) or type(made).__name__ != name:
            raise LPKError(f"The recording was made with {kind}, and optimizer= gives a {type(made).__name__}.")
        optimizers.append(_bare_copy(made))
    return optimizers


def _bare_copy(optimizer: Optimizer) -> Optimizer:
    bare = object.__new__(type(optimizer))
    Optimizer.__setstate__(bare, {"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": []})
    others = {key: value for key, value in vars(optimizer).items() if key not in (*vars(bare), *_ATTACHED)}
    vars(bare).update({key: copy.copy(value) for key, value in others.items()})
    return bare


def set_groups(optimizer: Optimizer, groups: list[dict[str, Any]], parameters: Mapping[str, Tensor]) -> None:
    optimizer.param_groups = [
        optimizer.defaults | group | {"params": [parameters[name] for name in group["params"]]} for group in groups
    ]
