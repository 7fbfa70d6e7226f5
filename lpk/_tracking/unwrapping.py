"""Finding the model and the optimizer inside their wrappers, and the parameters that the optimizer moves."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lpk._errors import LPKError, require_module
from lpk._ranks import Ranks

_SHARDED = {"FullyShardedDataParallel": "FSDP", "FSDPModule": "FSDP", "DeepSpeedEngine": "DeepSpeed"}


def refuse_sharding(name: str) -> LPKError:
    return LPKError(f"{name} splits the weights over ranks, and lpk needs them whole. Use DistributedDataParallel.")


def unwrap(model: Any, optimizer: Any) -> tuple[nn.Module, Optimizer, Ranks]:
    require_module(model)
    for kind in {cls.__name__ for module in model.modules() for cls in type(module).__mro__} & _SHARDED.keys():
        raise refuse_sharding(_SHARDED[kind])
    if isinstance(model, nn.DataParallel):
        raise LPKError("DataParallel runs copies of the model, which lpk cannot follow. Use DistributedDataParallel.")
    if {cls.__name__ for cls in type(optimizer).__mro__} & {"AcceleratedOptimizer", "LightningOptimizer"}:
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise LPKError(f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, optimizer, Ranks.of(model.process_group)
    return model, optimizer, Ranks()


def optimized_parameters(model: nn.Module, optimizer: Optimizer, frozen_too: bool = False) -> dict[str, Tensor]:
    """By name. One that lives outside the model, such as a loss's temperature, is named by its place."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    found = {
        names.get(id(parameter), f"param_groups[{number}][{place}]"): parameter
        for number, group in enumerate(optimizer.param_groups)
        for place, parameter in enumerate(group["params"])
        if parameter.requires_grad or frozen_too
    }
    if not any(id(parameter) in names for parameter in found.values()):
        raise LPKError("The optimizer has no trainable parameter of this model; pass the model that it was made for.")
    return found
