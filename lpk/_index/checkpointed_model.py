"""The user's model at each of its checkpoints in turn, with one of them in memory at a time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from lpk._checkpoints.checkpoint import Checkpoint
from lpk._checkpoints.keys import KeyMatcher, Match, plain_name
from lpk._checkpoints.libraries import require_same_adapter
from lpk._data.batches import LossFn
from lpk._errors import LPKError, some_of
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import own_work
from lpk._isolation.randomness import without_drawing
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import ModelValues, is_half
from lpk._memory import Budget
from lpk._storage.fingerprint import fingerprint
from lpk._storage.plain import checksum
from lpk._weights import Weights


class CheckpointedModel:
    """A model, the names of its `indexed` parameters, and its `checkpoints`.

    `values` is always the same object, and has the values of the checkpoint last gone to. `survey` sets `digests`, one
    for each checkpoint, and `frozen`, a checksum of each tensor that the model itself must supply. If it `widens`,
    passes run on float32 copies of what is in half precision. Its other methods work only within `in_use`.
    """

    tracked: TrackedModel
    _matcher: KeyMatcher

    def __init__(self, module: nn.Module, indexed: Sequence[str], checkpoints: Sequence[Checkpoint]) -> None:
        self._module, self._indexed, self.checkpoints = module, indexed, checkpoints
        self.values, self._held, self._widened = ModelValues(), -1, Weights()
        self.digests, self.frozen = list[str](), dict[str, str]()
        self.widens = self.would_round = False

    def _tracked(self) -> TrackedModel:
        named = dict(self._module.named_parameters())
        if missing := [name for name in self._indexed if name not in named]:
            raise LPKError(f"The model has lost {some_of(missing)} since it was indexed, as by merging an adapter.")
        if any(parameter.is_meta for parameter in named.values()):
            raise LPKError("The model is on the meta device; make it on the device that is to do the work.")
        return TrackedModel.of(self._module, {name: named[name] for name in self._indexed})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A block for lpk's work on the model as it is now. It draws nothing, and leaves no checkpoint held."""
        self.tracked = self._tracked()
        self._matcher = KeyMatcher(self.tracked)
        with own_work(self.tracked.device), without_drawing(self.tracked.device):
            try:
                with interruptible():
                    yield
            finally:
                self._release()
                self._widened = {}

    def engine(self, loss_fn: LossFn, budget: Budget) -> Engine:
        """An engine for passes at `values`. Each has a twin of its own, since a lasting one would hold a checkpoint."""
        return Engine(Sandbox(self.tracked, loss_fn, widens=self.widens), budget)

    def survey(self) -> None:
        """Read every checkpoint once, so that a fault shows before the work starts.

        It sets `would_round` if some checkpoint has more precise values than the model's half precision holds.
        """
        own, remarks, lacking = self._matcher.tensors, dict[str, str](), set[str]()
        for checkpoint in self.checkpoints:
            match = self._matched(checkpoint)
            for name in self._indexed:
                if not match.values[name].isfinite().all():
                    raise LPKError(f"In {checkpoint.name}, {name} is NaN or infinite. Pass only earlier checkpoints.")
            self.digests.append(_digest(match.values))
            self.would_round |= any(
                is_half(own[name]) and t.dtype != own[name].dtype for name, t in match.values.items()
            )
            lacking |= own.keys() - match.values.keys()
            for remark in self._remarks(match):
                remarks.setdefault(remark, checkpoint.name)
            del match  # before the next is read
        for remark, name in remarks.items():
            warnings.warn(f"{name} {remark}", stacklevel=3)
        pairs = zip(self.checkpoints, self.digests, strict=True)
        if same := [checkpoint.name for checkpoint, digest in pairs if self.digests.count(digest) > 1]:
            warnings.warn(
                f"Some checkpoints have the same weights: {some_of(same)}. model.state_dict() shares the model's "
                "tensors, so keep a copy.deepcopy of it.",
                stacklevel=3,
            )
        # PEFT keeps a head's first weights, which are random and not used, as its "original_module".
        self.frozen = {plain_name(name): checksum(own[name]) for name in lacking if ".original_module." not in name}

    def _remarks(self, match: Match) -> Iterator[str]:
        """What the user should know of a checkpoint that can be used, as the ends of sentences."""
        if match.unused:
            yield f"has {some_of(match.unused)}, which the model lacks. Is this the model that was trained?"
        layers = {name.rpartition(".")[0] for name in match.values}
        parameters = {name: own for name, own in self._matcher.tensors.items() if isinstance(own, nn.Parameter)}
        is_whole = parameters.keys() <= match.values.keys()  # and no adapter, which comes without the base's buffers
        buffers = [name for name in self._matcher.tensors if name not in parameters]
        changing = [name for name, parameter in parameters.items() if parameter.requires_grad]
        changing += [name for name in buffers if is_whole or name.rpartition(".")[0] in layers]
        if lacking := [name for name in changing if name not in match.values]:
            yield f"lacks {some_of(lacking)}, which training may have changed. The model's own values are used."

    def require_frozen_unchanged(self) -> None:
        own = {plain_name(name): tensor for name, tensor in self._matcher.tensors.items()}
        if changed := sorted(name for name, was in self.frozen.items() if checksum(own.get(name)) != was):
            raise LPKError(
                f"The model's {some_of(changed)} changed after it was indexed, and the checkpoints have no values of "
                "their own there. Restore the model, or build a new index."
            )

    def start(self, widens: bool) -> None:
        """Choose whether it `widens`, and go to the first checkpoint."""
        self._release()
        self.widens, self._widened = widens, {}
        self.go_to(0)

    def go_to(self, number: int) -> None:
        """Give `values` those of a checkpoint. Refuses one that has changed since the survey."""
        if self._held == number:
            return
        self._release()
        checkpoint, own = self.checkpoints[number], self._matcher.tensors
        found = self._matched(checkpoint).values
        if _digest(found) != self.digests[number]:
            raise changed_checkpoint(checkpoint.name)
        if self.widens:  # once, and not in each pass
            half = (name for name in own.keys() - found.keys() - self._widened.keys() if is_half(own[name]))
            self._widened |= {name: own[name].detach().float() for name in half}
        for name, tensor in (self._widened | found).items():
            dtype = torch.float32 if self.widens and is_half(own[name]) else own[name].dtype
            table = self.values.weights if isinstance(own[name], nn.Parameter) else self.values.buffers
            table[name] = tensor.to(dtype).to(own[name].device)
        self._held = number

    def _matched(self, checkpoint: Checkpoint) -> Match:
        with without_drawing(self.tracked.device), interruptible():
            match = self._matcher.match(checkpoint.tensors(), checkpoint.name)
        if checkpoint.path is not None:
            require_same_adapter(self._module, checkpoint.path)
        return match

    def _release(self) -> None:
        self._held = -1
        self.values.weights.clear()
        self.values.buffers.clear()


def changed_checkpoint(name: str) -> LPKError:
    return LPKError(
        f"The weights of {name} are not those that were indexed: it was changed, or is another checkpoint. "
        "Put it back, or build a new index in another folder."
    )


def _digest(values: Weights) -> str:
    return fingerprint({plain_name(name): [tensor] for name, tensor in values.items()})
