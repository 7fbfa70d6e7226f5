"""Reading samples that a user hands over whole: a batch, a DataLoader, a Dataset or a list of samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lpk._data.batches import Batch, possible_sizes
from lpk._errors import LPKError, is_out_of_memory
from lpk._interrupts import interruptible
from lpk._isolation.randomness import without_drawing
from lpk._isolation.sandbox import Sandbox

_T = TypeVar("_T")
_BATCH_SIZE = 64


def batch_or_loader(sandbox: Sandbox, data: Any, batch_size: int = _BATCH_SIZE) -> Any:
    """`data` as a batch or a DataLoader. A watched loader is unwrapped, since reading it would announce its batches."""
    data = getattr(data, "__wrapped__", data)
    return DataLoader(data, batch_size) if needs_collating(sandbox, data) else data


def needs_collating(sandbox: Sandbox, data: Any) -> bool:
    """Whether `data` is a data set or a list of samples. A list that `loss_fn` can take, as `[x, y]`, is a batch."""
    if isinstance(data, Dataset) or _is_indexed(data) and not possible_sizes(data):
        return True
    if not isinstance(data, list) or len({_form(item) for item in data}) != 1:
        return False
    try:
        sandbox.run(lambda model: model.loss_fn(model.module, Batch(data, 0).to(model.device).data))
    except Exception as error:
        return not is_out_of_memory(error)
    return False


def _is_indexed(data: Any) -> bool:
    """Whether `data` is indexed like a Dataset without being one of torch's, as those of Hugging Face are."""
    is_container = isinstance(data, Mapping | list | tuple | str | Tensor)
    return not is_container and isinstance(data, Sized) and hasattr(data, "__getitem__")


def _form(item: Any) -> Any:
    return (item.ndim, item.dtype) if isinstance(item, Tensor) else type(item)


def each_batch(sandbox: Sandbox, function: Callable[[Any], _T], data: Any, what: str) -> list[_T]:
    """`function` of each batch's data. Loading draws no random numbers that training would have drawn."""
    data = batch_or_loader(sandbox, data)
    if isinstance(data, Mapping) and data and all(_is_indexed(v) and hasattr(v, "column_names") for v in data.values()):
        raise LPKError(f"{what} has several data sets ({', '.join(map(str, data))}); pass one of them.")
    items = loaded(data, what) if isinstance(data, DataLoader) else [data]
    with without_drawing(sandbox.model.device), interruptible():
        found = list(map(function, items))
    if not found:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    return found


def loaded(batches: Iterable[Any], what: str) -> Iterator[Any]:
    """The `batches` of a loader of `what`, whose failure is reported as such."""
    try:
        yield from batches
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise LPKError(
            f"The samples of {what} could not be made into batches ({type(error).__name__}: {error}). They must be "
            "as the collator expects them: tokenized, say, and with no other columns. Or pass a DataLoader that has "
            "the right collator, such as a Trainer's own."
        ) from error
