"""Which of a checkpoint's tensors is which of the model's."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lpk._checkpoints.libraries import converted_by_transformers, indexed_adapter
from lpk._errors import LPKError, some_of
from lpk._isolation.model import TrackedModel
from lpk._weights import Weights

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def plain_name(key: str, wrappers: Collection[str] = _WRAPPERS) -> str:
    """`key` without the parts that `torch.compile` and other `wrappers` add to it, wherever they stand."""
    return ".".join(part for part in key.split(".") if part not in wrappers)


@dataclass(frozen=True)
class Match:
    """A checkpoint's `values` by the model's names, and the keys beside them that are `unused`."""

    values: Weights
    unused: list[str]


@dataclass(frozen=True)
class _Reading:
    """One way to read a checkpoint: the `keys` that it has behind `prefix` for each of the model's names."""

    prefix: str
    keys: dict[str, list[str]]


class KeyMatcher:
    """Finds the parameters and buffers of `model` in checkpoints, each of which must have `model.parameters`.

    `tensors` are all that a checkpoint may supply, by the names that lpk's passes use.
    """

    def __init__(self, model: TrackedModel) -> None:
        self._module, self._required = model.module, list(model.parameters)
        state = {key: t for key, t in model.module.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        self._parameters = {name: p for name, p in model.module.named_parameters() if type(p) is nn.Parameter}
        saved = set(map(id, state.values()))
        self.tensors: Weights = {name: buffer for name, buffer in model.buffers().items() if id(buffer) in saved}
        self.tensors |= self._parameters | model.parameters
        # A tied tensor has several keys, and PEFT has keys of its own.
        keys = state | indexed_adapter(model.module, model.parameters)[1] | self.tensors
        # DistributedDataParallel adds "module", but so may the user's own model.
        is_distinct = len({plain_name(key, _WRAPPERS | {"module"}) for key in keys}) == len(set(map(plain_name, keys)))
        self._wrappers = _WRAPPERS | {"module"} if is_distinct else _WRAPPERS
        names_of = defaultdict(list)
        for name, tensor in self.tensors.items():
            names_of[id(tensor)].append(name)
        self._names = {plain_name(key, self._wrappers): names_of[id(tensor)] for key, tensor in keys.items()}

    def match(self, saved: Weights, source: str) -> Match:
        """The model's tensors among those `saved` in the checkpoint `source`. Refuses what is missing or ambiguous."""
        readings = self._best_readings(saved)
        lacks_some = not self._parameters.keys() <= readings[0].keys.keys()
        if lacks_some and _unused(saved, readings[0]) and (converted := converted_by_transformers(self._module, saved)):
            others = self._best_readings(converted)
            if self._found(others[0]) > self._found(readings[0]):
                saved, readings = converted, others
        if missing := [name for name in self._required if name not in readings[0].keys]:
            raise LPKError(
                f"{source} lacks {len(missing)} of the {len(self._required)} indexed parameters: {some_of(missing)}. "
                f"Its keys are {some_of(_unused(saved, readings[0]) or list(saved)) or 'of no tensor'}. Pass the model "
                "as it was trained, with any adapter; or leave those parameters out with parameters=."
            )
        fitting = [reading for reading in readings if self._misfit(saved, reading) is None]
        if not fitting:
            raise LPKError(f"In {source}, {self._misfit(saved, readings[0])}. Pass the model as it was trained.")
        values = {}
        for name, (first, *_) in fitting[0].keys.items():
            for key in (key for reading in fitting for key in reading.keys.get(name, ())):
                if key != first and not _same(saved[first], saved[key]):
                    raise LPKError(
                        f"{source} is ambiguous: {first} and {key} differ, and each may be the model's {name}. Pass a "
                        "function that loads it and returns only the state dict that you mean, with the weights tied "
                        "as the model's are."
                    )
            values[name] = saved[first]
        return Match(values, _unused(saved, fitting[0]))

    def _found(self, reading: _Reading) -> tuple[int, int]:
        return sum(name in reading.keys for name in self._required), len(reading.keys)

    def _best_readings(self, saved: Weights) -> list[_Reading]:
        """The readings that find the most. The model's own wrappers are taken off only as far as is needed."""
        best = [_Reading("", {})]
        for wrapper in self._own_wrappers():
            by_prefix: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for key in saved:
                parts = plain_name(key, self._wrappers).split(".")
                for cut in range(len(parts)):
                    for name in self._names.get(wrapper + ".".join(parts[cut:]), ()):
                        by_prefix["".join(f"{part}." for part in parts[:cut])][name].append(key)
            readings = [_Reading(prefix, dict(keys)) for prefix, keys in by_prefix.items()]
            if (most := max(map(self._found, readings), default=(0, 0))) > self._found(best[0]):
                best = [reading for reading in readings if self._found(reading) == most]
            if most[0] == len(self._required):
                break
        return best

    def _own_wrappers(self) -> Iterator[str]:
        """The prefixes of the modules that hold all parameters, as a LightningModule's one attribute does."""
        around_layers = [plain_name(name, self._wrappers).split(".")[:-2] for name in self._parameters]
        shared = os.path.commonprefix(around_layers) or []
        return ("".join(f"{part}." for part in shared[:length]) for length in range(len(shared) + 1))

    def _misfit(self, saved: Weights, reading: _Reading) -> str | None:
        """A phrase about a parameter that has another shape under this `reading`, if there is one."""
        for name, keys in reading.keys.items():
            wanted = tuple(self.tensors[name].shape)
            for key in keys if name in self._parameters else ():
                if saved[key].shape != wanted:
                    return f"{key} has shape {tuple(saved[key].shape)}, and the model's {name} has {wanted}"
        return None


def _unused(saved: Weights, reading: _Reading) -> list[str]:
    used, wrappers = {key for keys in reading.keys.values() for key in keys}, _WRAPPERS | {"module"}
    prefix = plain_name(reading.prefix, wrappers)
    return [key for key in saved if key not in used and plain_name(key, wrappers).startswith(prefix)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.nan_to_num(), b.to(a).nan_to_num())
