"""Reading a DataLoader a batch at a time, with the id of each sample."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lpk._data.batches import Batch
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError
from lpk._samples.cutting import Cutter
from lpk._samples.loading import loaded


def numbered_batches(cutter: Cutter, loader: DataLoader[Any], what: str) -> Iterator[tuple[Tensor, Batch]]:
    """The ids and the samples of each batch of `loader`. A stream's samples are numbered as they arrive."""
    listener = LoaderListener(loader)
    with listener.listening():
        batches = iter(listener.loader)
    for data in loaded(batches, what):
        batch = cutter.sized(data)
        if (fetched := listener.identify(data, lambda: batch.size)) is None:  # noqa: B023  (it is called at once)
            continue
        if fetched.mistake is not None or len(fetched.ids) != batch.size:
            raise LPKError(
                f"For {what}, collate_fn reorders, drops or adds samples, or joins them as padding_free does, and lpk "
                "cannot tell which is which. Pass a DataLoader whose batches have one row for each sample, in the "
                "order given."
            )
        yield fetched.ids, batch
