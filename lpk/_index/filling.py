"""Giving a store all its shards: checking those that it has against the training set, and building the rest."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from lpk._errors import LPKError, NotFinite, some_of
from lpk._index.comparing import losses_differ, other_samples
from lpk._index.features import FeatureMaker
from lpk._index.inverse import RANK
from lpk._index.sharing import build_with_others, place_in_job
from lpk._index.statistics import SampleStatistics
from lpk._index.store import Description, Shard, Store
from lpk._index.training_set import Chunk, TrainingSet
from lpk._memory import require_disk
from lpk._progress import progress_bar
from lpk._storage.fingerprint import RunningFingerprint


def require_room(about: Description, samples: int, folder: Path) -> None:
    """Refuse unless the disk has room for the shards of so many more `samples`, and for the inverse."""
    size = about.bytes_for(samples) + 4 * about.width * min(RANK, about.samples)
    require_disk(
        size, folder, f"The index of {about.samples} samples", "Lower width, or pass a folder on another disk."
    )


def fill(store: Store, samples: TrainingSet, maker: FeatureMaker, is_shared: bool, progress: bool) -> SampleStatistics:
    """Complete `store`, with the job's other ranks if it `is_shared`. Warns of samples that are not finite."""
    about, rank = store.description, place_in_job()[0]
    spans, statistics = about.spans, SampleStatistics.empty(about.samples)
    known = _checked(store, samples, maker, statistics, progress and not rank)
    missing = [number for number in range(len(spans)) if number not in known]
    if missing and store.folder is not None:
        require_room(about, sum(len(spans[n]) for n in missing if not store.has("shard", n)), store.folder)

    def build(numbers: list[int]) -> None:
        total = len(about.checkpoints) * sum(len(spans[number]) for number in numbers)
        with progress_bar(progress and not rank, "index", total=total, unit="gradient") as bar:
            for number, chunks in zip(numbers, samples.read([spans[number] for number in numbers]), strict=True):
                store.write("shard", number, shard := _shard(spans[number], chunks, maker, bar.update))
                statistics.fill(spans[number], shard)
                known.add(number)
                del shard  # before the next is made

    if missing and is_shared and store.folder is not None:
        build_with_others(store.folder, len(spans), lambda number: store.has("shard", number), build)
    elif missing:
        build(missing)
    for number in set(missing) - known:
        statistics.fill(spans[number], store.read("shard", number))
    if not statistics.finite.any():
        raise NotFinite("No training sample has a finite loss and gradient at every checkpoint; check loss_fn.")
    if len(faulty := (~statistics.finite).nonzero()[:, 0]):
        warnings.warn(
            f"The loss or gradient of training sample {some_of(faulty.tolist(), 20)} is NaN or infinite at some "
            "checkpoint. Such a sample scores 0.",
            stacklevel=3,
        )
    return statistics


def _checked(
    store: Store, samples: TrainingSet, maker: FeatureMaker, statistics: SampleStatistics, progress: bool
) -> set[int]:
    """The numbers of the sound shards, whose `statistics` are filled in. Refuses shards of other samples or losses."""
    spans, sound = store.description.spans, set[int]()
    present = [number for number in range(len(spans)) if store.has("shard", number)]
    pairs = zip(present, samples.read([spans[number] for number in present]), strict=True)
    for number, chunks in progress_bar(progress and bool(present), "opening", pairs, total=len(present)):
        try:
            shard = store.read("shard", number)
        except LPKError as error:
            warnings.warn(f"{error} It is built again.", stacklevel=4)
            store.discard("shard", number)
            continue
        span, digest, other_losses = spans[number], RunningFingerprint(), None
        for chunk in chunks:
            digest.add(chunk.columns())
            other_losses = other_losses or losses_differ(store, chunk, shard.losses[chunk.ids - span.start, -1], maker)
        if shard.digest != str(digest):  # other samples have other losses too
            raise other_samples(store.folder, span)
        if other_losses:
            raise other_losses
        statistics.fill(span, shard)
        sound.add(number)
    return sound


def _shard(span: range, chunks: Iterable[Chunk], maker: FeatureMaker, advance: Callable[[int], object]) -> Shard:
    digest, tables = RunningFingerprint(), list[torch.Tensor]()
    for chunk in chunks:
        digest.add(chunk.columns())
        found = maker(chunk.batches, advance)
        parts = found.vectors.half(), found.losses, found.norms
        tables = tables or [part.new_empty(len(span), part.shape[1]) for part in parts]
        for table, part in zip(tables, parts, strict=True):
            table[chunk.ids - span.start] = part
    return Shard(str(digest), *tables)
