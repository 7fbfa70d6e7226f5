"""Batches as users have them: any nesting of tensors, with one axis that runs over samples."""

import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lpk._errors import LPKError, WrongCount
from lpk._torch.devices import moved

LossFn = Callable[[Any, Any], Tensor]
PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})

_SCALAR_REMEDY = (
    'Pass reduction="none". A model that returns its own .loss has already averaged it: compute the losses from its '
    "logits, as lpk.losses.cross_entropy and lpk.losses.causal_lm do. The loop can go on training on .loss."
)
_OBJECT_DEPTH = 4
_LEAF = operator.itemgetter(1)
_NOT_DATA = (type, types.ModuleType, types.FunctionType, torch.nn.Module, torch.utils.data.Dataset)


is_tensor: Callable[[Any], bool] = Tensor.__instancecheck__  # for `map` and `filter`, which then stay in C


def _is_column(tree: Any) -> bool:
    """Whether this is a list with one plain value per sample, as the default collation makes of strings."""
    is_filled = _kind_of(type(tree)) == "sequence" and bool(tree) and _kind_of(type(tree[0])) == "plain"
    return is_filled and all(_kind_of(type(value)) == "plain" for value in tree)


def _kind(cls: Any) -> str:
    kinds = {"tensor": Tensor, "plain": (str, int, float), "mapping": Mapping, "sequence": (list, tuple)}
    found = [kind for kind, base in kinds.items() if issubclass(cls, base)]  # type: ignore[arg-type]
    return found[0] if found else "dataclass" if dataclasses.is_dataclass(cls) else "object"


_kind_of: Callable[[Any], str] = functools.lru_cache(256)(_kind)


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if (kind := _kind_of(type(tree))) == "mapping":
        return tree
    if kind == "sequence":
        return None if tree and type(tree[0]) is not Tensor and _is_column(tree) else dict(enumerate(tree))
    if kind == "dataclass":
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _held_tensors(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """The tensors in the attributes of a batch object, as graph libraries have, or of the objects in those."""
    if isinstance(value, Tensor):
        yield path, value
    elif id(value) not in seen and len(path) <= _OBJECT_DEPTH and not isinstance(value, _NOT_DATA):
        seen.add(id(value))
        for key, child in (_children(value) or getattr(value, "__dict__", {})).items():
            yield from _held_tensors(child, (*path, key), seen)


def leaves(tree: Any, path: tuple[Any, ...] = (), objects: bool = True) -> list[tuple[tuple[Any, ...], Any]]:
    """Every leaf with the keys that lead to it. With `objects`, the tensors in an object's attributes are leaves."""
    if _kind_of(type(tree)) == "tensor":
        return [(path, tree)]
    if (children := _children(tree)) is None:
        held = _held_tensors(tree, (), set()) if objects else ()
        return [((*path, *place), tensor) for place, tensor in held] or [(path, tree)]
    found: list[Any] = []
    for key, child in children.items():
        found += [((*path, key), child)] if type(child) is Tensor else leaves(child, (*path, key), objects)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [tree] if type(tree) is Tensor else [*filter(is_tensor, map(_LEAF, leaves(tree)))]


def tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among a call's arguments. It runs for every torch function, so it looks only one list deep."""
    found: list[Any] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        found += value if type(value) in (list, tuple) else (value,)
    return [*filter(is_tensor, found)]


def map_leaves(function: Callable[[Any], Any], tree: Any, objects: bool = True, only_tensors: bool = False) -> Any:
    """A tree of the same container types, with `function` applied to the leaves in the order of `leaves`."""
    if (kind := _kind_of(type(tree))) == "tensor":
        return function(tree)
    if (children := _children(tree)) is None:
        if objects and (held := list(_held_tensors(tree, (), set()))):
            return copy.deepcopy(tree, {id(t): function(t) for _, t in held})  # these stand for the copies
        return tree if only_tensors else function(tree)
    mapped = {}
    for key, child in children.items():
        mapped[key] = function(child) if type(child) is Tensor else map_leaves(function, child, objects, only_tensors)
    if type(tree) in (dict, list, tuple):
        return mapped if type(tree) is dict else type(tree)(mapped.values())
    if isinstance(tree, PackedSequence) and isinstance(mapped[1], Tensor):
        mapped[1] = mapped[1].cpu()  # torch refuses its batch sizes anywhere else
    if kind == "sequence":
        return type(tree)(*mapped.values()) if hasattr(tree, "_fields") else type(tree)(mapped.values())
    if kind == "mapping" and not isinstance(tree, MutableMapping):
        return mapped
    result = copy.copy(tree)
    for key, child in mapped.items():
        if kind == "mapping":
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def map_tensors(function: Callable[[Tensor], Any], tree: Any, objects: bool = True) -> Any:
    return map_leaves(function, tree, objects, only_tensors=True)


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if _is_column(leaf) else ()


def possible_sizes(data: Any) -> list[int]:
    """What the number of samples in `data` may be, likeliest first."""
    shapes = [shape for _, leaf in leaves(data) if (shape := _shape(leaf))]
    leading = list(dict.fromkeys(shape[0] for shape in shapes))
    sequence_first = [shape[1] for shape in shapes if len(shape) > 1 and all(s[1:2] == shape[1:2] for s in shapes)]
    return sorted(leading, key=lambda size: -sum(size in shape[:2] for shape in shapes)) + sequence_first[:1]


def require_losses(losses: Any, size: int) -> Tensor:
    """The result of a `loss_fn`, checked to be one loss for each of `size` samples."""
    if not isinstance(losses, Tensor):
        raise LPKError(f"loss_fn returned a {type(losses).__name__}; it must return a tensor of one loss per sample.")
    if losses.shape != (size,):
        remedy = _SCALAR_REMEDY if losses.ndim == 0 else "Sum or average each sample's terms."
        message = (
            f"loss_fn returned shape {tuple(losses.shape)} for a batch of {size}; "
            f"it must return one loss per sample, shape ({size},). {remedy}"
        )
        raise WrongCount(message, len(losses)) if losses.ndim == 1 else LPKError(message)
    return losses


@dataclass(frozen=True)
class Batch:
    """What `loss_fn` takes, and the number of samples in it."""

    data: Any
    size: int
    cuttable: bool = True  # whether a leaf's first axis of length `size` runs over the samples; else it runs whole
    picked: Tensor | None = None  # which losses are meant, of a batch that runs whole

    def to(self, device: torch.device) -> "Batch":
        return Batch(
            map_tensors(functools.partial(moved, device=device), self.data), self.size, self.cuttable, self.picked
        )

    def shows_size(self) -> bool:
        """Whether the number of samples is among the `possible_sizes`."""
        found = tensors(self.data)
        return bool(found) and found[0].shape[:1] == (self.size,) or self.size in possible_sizes(self.data)

    def few(self, count: int) -> "Batch":
        """At most `count` samples from all over the batch, where it is plain how to take them."""
        if self.size <= count or self.stacked_form() is None:
            return self
        return self.take(np.linspace(0, self.size - 1, count).astype(int))

    def take(self, rows: Sequence[int] | np.ndarray) -> "Batch":
        index = torch.as_tensor(np.asarray(rows), dtype=torch.long, device="cpu")
        if not self.cuttable:
            return Batch(self.data, len(index), False, index if self.picked is None else self.picked[index])

        def take_leaf(leaf: Any) -> Any:
            shape = _shape(leaf)
            if self.size not in shape:
                return leaf
            if isinstance(leaf, Tensor):
                compressed = leaf.layout not in (torch.strided, torch.sparse_coo)
                source = leaf.to_sparse_coo() if compressed else leaf
                taken = source.index_select(shape.index(self.size), index.to(leaf.device))
                return taken.to_sparse(layout=leaf.layout) if compressed else taken
            if isinstance(leaf, np.ndarray):
                return leaf.take(index.numpy(), shape.index(self.size))
            return type(leaf)(leaf[row] for row in rows)

        return Batch(map_leaves(take_leaf, self.data), len(index))

    def samples_first(self, leaf: Any) -> list[Any]:
        """A leaf's values in the order of the samples; nothing for a leaf that all samples share."""
        shape = _shape(leaf)
        if not self.cuttable:
            return [leaf] if shape else []
        if self.size not in shape:
            return []
        if isinstance(leaf, Tensor):
            return [leaf.to_dense().movedim(shape.index(self.size), 0)]
        return [np.moveaxis(leaf, shape.index(self.size), 0)] if isinstance(leaf, np.ndarray) else list(leaf)

    def has_samples_first(self) -> bool:
        """Whether the samples come first in every leaf that has an axis of their number."""
        shapes = [_shape(leaf) for _, leaf in leaves(self.data)]
        return all(shape[0] == self.size for shape in shapes if self.size in shape)

    def stacked_form(self) -> list[Any] | None:
        """A value equal for batches that `concatenate` can join; None unless all leaves are tensors, samples first."""
        found = list(leaves(self.data))
        if self.cuttable and all(isinstance(leaf, Tensor) and leaf.shape[:1] == (self.size,) for _, leaf in found):
            return [(path, leaf.shape[1:], leaf.dtype) for path, leaf in found]
        return None


def taken_from(batches: Sequence[Batch], rows: np.ndarray) -> list[Batch]:
    """Some `rows` of consecutive `batches`, in increasing order, as a batch from each that has any."""
    starts = np.cumsum([0, *(batch.size for batch in batches)])
    parts = zip(batches, np.split(rows, np.searchsorted(rows, starts[1:-1])), starts, strict=False)
    return [batch.take(part - start) for batch, part, start in parts if len(part)]


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(tensors(batch.data) for batch in batches), strict=True)
    return Batch(map_tensors(lambda _: torch.cat(next(columns)), batches[0].data), sum(batch.size for batch in batches))
