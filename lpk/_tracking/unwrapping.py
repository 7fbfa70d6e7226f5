"""Finding the model and the optimizers inside their wrappers, and the parameters that they move."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lpk._errors import FROM_CHECKPOINTS, LPKError, require_module
from lpk._isolation.model import refuse_compiled, sharded_by
from lpk._optimizers.wrappers import followed_optimizers
from lpk._ranks import Ranks


def refuse_sharding(name: str) -> LPKError:
    return LPKError(
        f"{name} splits the weights over ranks, and lpk needs them whole. Use DistributedDataParallel. "
        f"{FROM_CHECKPOINTS}"
    )


def unwrap(model: Any, optimizer: Any, needs_rule: bool) -> tuple[nn.Module, list[Optimizer], Ranks]:
    """The model and its optimizers without their wrappers, and the ranks that train them. Refuses sharded models."""
    require_module(model)
    if sharding := sharded_by(model):
        raise refuse_sharding(sharding)
    refuse_compiled(model)
    if isinstance(model, nn.DataParallel):
        raise LPKError("DataParallel runs copies of the model, which lpk cannot follow. Use DistributedDataParallel.")
    optimizers = followed_optimizers(optimizer, needs_rule)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, optimizers, Ranks.of(model.process_group, model)
    return model, optimizers, Ranks()


def optimized_parameters(
    model: nn.Module, optimizers: Sequence[Optimizer], frozen_too: bool = False
) -> dict[str, Tensor]:
    """The optimizers' parameters by name. One outside the model, such as a temperature, is named by its place."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [(owner, group) for owner, optimizer in enumerate(optimizers) for group in optimizer.param_groups]
    found, owners = dict[str, Tensor](), dict[int, int]()
    for number, (owner, group) in enumerate(groups):
        for place, parameter in enumerate(group["params"]):
            name = names.get(id(parameter), f"param_groups[{number}][{place}]")
            if parameter.requires_grad and owners.setdefault(id(parameter), owner) != owner:
                raise LPKError(f"Two of the optimizers have the parameter {name}; give each parameter to one.")
            if parameter.requires_grad or frozen_too:
                found[name] = parameter
    if not any(id(parameter) in names for parameter in found.values()):
        raise LPKError("The optimizer has no trainable parameter of this model; pass the model that it was made for.")
    return found
