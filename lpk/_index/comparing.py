"""Refusing to open a stored index for another model, data set or setting than it was built for."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import taken_from
from lpk._errors import LPKError, some_of
from lpk._index.checkpointed_model import changed_checkpoint
from lpk._index.features import FeatureMaker
from lpk._index.store import FIRST_SAMPLES, Description, Store
from lpk._index.training_set import Chunk

# So many losses of each chunk are computed again. They may differ by this share, as they can on another device.
_COMPARED, _TOLERANCE = 16, 2e-3


def another_index(folder: Path | None, difference: str) -> LPKError:
    return LPKError(f"The index in {folder} {difference}. Pass another folder, or delete its lpk-* files first.")


def other_samples(folder: Path | None, span: range) -> LPKError:
    return another_index(
        folder,
        f"is of another training set: some of the samples {span.start} to {span.stop - 1} differ, or are in another "
        "order, or are drawn with a random generator of the data set's own",
    )


def require_same_settings(folder: Path, stored: Description, width: int, seed: int) -> None:
    for name, was, now in (("width", stored.width, width), ("seed", stored.seed, seed)):
        if was != now:
            raise another_index(folder, f"was built with {name}={was}, and not {now}")


def require_same(folder: Path, stored: Description, own: Description) -> None:
    """Refuse unless the index that is `stored` is the one that `own` describes. Its shards may be of another size."""
    require_same_settings(folder, stored, own.width, own.seed)
    if names := _differing(stored.parameters, own.parameters):
        raise another_index(folder, f"is of another model, or of other parameters: they differ in {some_of(names)}")
    if len(stored.digests) != len(own.digests):
        raise another_index(folder, f"is of {len(stored.digests)} checkpoints, and not {len(own.digests)}")
    for name, was, now in zip(own.checkpoints, stored.digests, own.digests, strict=True):
        if was != now:
            raise changed_checkpoint(name)
    if names := _differing(stored.frozen, own.frozen):
        raise another_index(
            folder, f"is of another model: {some_of(names)}, which the checkpoints lack, had other values"
        )
    if stored.samples != own.samples:
        raise another_index(folder, f"is of a training set of {stored.samples} samples, and this one has {own.samples}")
    if stored.first_digest != own.first_digest:
        raise other_samples(folder, range(min(FIRST_SAMPLES, own.samples)))


def losses_differ(store: Store, chunk: Chunk, stored: Tensor, maker: FeatureMaker) -> LPKError | None:
    """A refusal, unless some samples from all over `chunk` have their `stored` losses at the last checkpoint."""
    rows = np.unique(np.linspace(0, len(chunk.ids) - 1, _COMPARED).astype(int))
    found = maker.last_losses(taken_from(chunk.batches, rows))
    dtypes = [p.dtype for p in maker.engine.model.module.parameters() if p.is_floating_point()]
    tolerance = max([_TOLERANCE, *(10 * torch.finfo(dtype).eps for dtype in dtypes if not store.description.widened)])
    first, again = stored[rows].nan_to_num(0, 0, 0), found.nan_to_num(0, 0, 0)
    if (first - again).norm() > tolerance * (first.norm() + 1e-2):
        worst = int((first - again).abs().argmax())
        return another_index(
            store.folder,
            f"is of another model or loss_fn: at the last checkpoint, sample {int(chunk.ids[rows[worst]])} had a loss "
            f"of {stored[rows[worst]]:.6g}, and now has {found[worst]:.6g}",
        )
    return None


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))
