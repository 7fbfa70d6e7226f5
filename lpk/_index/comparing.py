"""Refusing to open a stored index for another model, data set or setting than it was built for."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from lpk._errors import LPKError, some_of
from lpk._index.checkpointed_model import changed_checkpoint
from lpk._index.store import Description
from lpk._weights import rounding_tolerance


def another_index(folder: Path | None, difference: str) -> LPKError:
    return LPKError(f"The index in {folder} {difference}. Pass another folder, or remove that one to build it anew.")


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


def require_same(folder: Path, stored: Description, own: Description, model: nn.Module) -> None:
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
        raise other_samples(folder, range(len(stored.first_losses)))
    dtypes = [] if own.widened else [p.dtype for p in model.parameters() if p.is_floating_point()]
    tolerance = 10 * rounding_tolerance(max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)))
    first, again = (description.first_losses.nan_to_num(0, 0, 0) for description in (stored, own))
    if (first - again).norm() > tolerance * (first.norm() + 1e-2):
        raise another_index(
            folder,
            f"is of another model or loss_fn: at its first checkpoint, the first samples had a mean loss of "
            f"{first.mean():.6g}, and now have {again.mean():.6g}",
        )


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))
