"""A model together with the parameters that are tracked."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._class_names import class_names
from lpk._data.batches import Batch, LossFn, require_losses
from lpk._errors import FROM_CHECKPOINTS, LPKError, require_module
from lpk._isolation.contents import Contents

_SHARDED = {"FullyShardedDataParallel": "FSDP", "FSDPModule": "FSDP", "DeepSpeedEngine": "DeepSpeed"}
_GATHER = (
    "Load them into a model that is not sharded, and pass that one. get_model_state_dict in "
    "torch.distributed.checkpoint.state_dict gathers them, with options=StateDictOptions(full_state_dict=True). "
    "With such a model, lpk.build_index ranks the training samples from the checkpoints of a sharded run."
)


class ModuleTree:
    """What a walk through `module` finds: its `modules` and `parameters` by name, and its modules' `names` by `id`.

    `buffer_slots` has each buffer's full name, and the dict and key under which its module holds it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.modules, self.parameters = dict(module.named_modules()), dict(module.named_parameters())
        self.names = {id(own): name for name, own in self.modules.items()}
        self.batch_norms = [own for own in self.modules.values() if isinstance(own, _torch.BatchNorm)]
        self.buffer_slots = [
            (f"{prefix}.{key}".lstrip("."), _torch.buffer_slots(own), key)
            for prefix, own in self.modules.items()
            for key, buffer in _torch.buffer_slots(own).items()
            if buffer is not None
        ]
        tables = _torch.child_slots, _torch.parameter_slots, _torch.buffer_slots
        self.contents = Contents(table(own) for own in self.modules.values() for table in tables)


class TrackedModel:
    """A `module`, and by name the `parameters` whose gradients are wanted. Some of those may live outside it."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        self.module, self.parameters = module, dict(parameters)
        self.device = next(iter(parameters.values())).device
        self._tree: ModuleTree | None = None

    @staticmethod
    def of(module: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> "TrackedModel":
        """The user's model, checked. By default the parameters that require gradients are tracked."""
        require_module(module)
        if parameters is None:
            parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        if not parameters:
            raise LPKError("The model has no parameter that requires a gradient; unfreeze at least one.")
        model = TrackedModel(module, parameters)
        _refuse_unsupported(model)
        return model

    def tree(self) -> ModuleTree:
        """The model as it is now: modules may be added at any time. It is the same object until that happens."""
        if self._tree is None or self._tree.contents.differences():
            self._tree = ModuleTree(self.module)
        return self._tree

    def training_modules(self) -> list[nn.Module]:
        return [module for module in self.tree().modules.values() if module.training]

    def epsilon(self) -> float:
        """The rounding of the coarsest dtype among the parameters."""
        return max(torch.finfo(parameter.dtype).eps for parameter in self.parameters.values())

    def buffers(self) -> dict[str, Tensor]:
        return {name: slots[key] for name, slots, key in self.tree().buffer_slots}


class IsolatedModel(TrackedModel):
    """The model as a sandbox hands it out, with the `loss_fn` to call on it. Nothing done to it reaches training."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor], loss_fn: LossFn) -> None:
        super().__init__(module, parameters)
        self.loss_fn = loss_fn

    def losses(self, batch: Batch) -> Tensor:
        """One loss for each sample, with its graph: under `no_grad`, attention treats padding differently."""
        losses = self.loss_fn(self.module, batch.data)
        return require_losses(losses if batch.picked is None else losses[batch.picked], batch.size)


def sharded_by(model: nn.Module) -> str | None:
    """The name of what has split the weights of `model` over ranks, or None if they are whole."""
    kinds = {name for module in model.modules() for name in class_names(module)}
    if found := sorted(kinds & _SHARDED.keys()):
        return _SHARDED[found[0]]
    return "DTensor" if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()) else None


def refuse_compiled(model: nn.Module) -> None:
    """Refuse a model under `torch.compile`, for work on the user's training. lpk's own passes run it uncompiled."""
    for name, module in model.named_modules():
        if _torch.is_compiled(module):
            raise LPKError(
                f"{name or 'The model'} went through torch.compile, which hides the layers of a training pass from "
                f"lpk. Use the uncompiled model. {FROM_CHECKPOINTS}"
            )


def _refuse_unsupported(model: TrackedModel) -> None:
    if sharding := sharded_by(model.module):
        raise LPKError(f"{sharding} splits the weights over ranks, and lpk needs them whole. {_GATHER}")
    for name, module in model.module.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise LPKError(
                f"{name or 'The model'} went through TorchScript, which hides its layers from lpk. Use the model that "
                "it was made from."
            )
    for name, parameter in model.parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise LPKError(f"{name} belongs to a lazy module and has no shape yet; run one forward pass first.")
        if parameter.is_complex():
            raise LPKError(f"{name} is complex, and lpk needs real parameters; keep its two parts as a last axis.")
        if parameter.device != model.device:
            raise LPKError(f"{name} is on {parameter.device} and others on {model.device}; use one device.")
