"""An index that is built, and the queries that it answers by reading its shards in turn."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lpk._data.batches import LossFn
from lpk._data.loaders import LoaderListener
from lpk._errors import DiskFull, LPKError, require_choice, require_count, some_of
from lpk._gradients.forms.terms import spans
from lpk._index.checkpointed_model import CheckpointedModel
from lpk._index.features import FeatureMaker
from lpk._index.inverse import Inverse, inverse_of
from lpk._index.probes import Probes
from lpk._index.scores import Query, Scores, in_order
from lpk._index.statistics import SampleStatistics
from lpk._index.store import Store
from lpk._memory import Budget, require_memory
from lpk._progress import progress_bar
from lpk._samples.loading import needs_collating


class Index:
    """A sketch of each training sample's gradients at some checkpoints. `lpk.build_index` makes or opens one."""

    def __init__(
        self,
        model: CheckpointedModel,
        loss_fn: LossFn,
        loader: DataLoader[Any] | None,
        store: Store,
        statistics: SampleStatistics,
        budget: Budget,
        progress: bool,
    ) -> None:
        self._model, self._loss_fn, self._loader, self._store = model, loss_fn, loader, store
        self._statistics, self._budget, self._progress = statistics, budget, progress

    def query(
        self,
        probes: Any,
        *,
        by: str = "alignment",
        measure: LossFn | None = None,
        probe_groups: Any = None,
        top: int | None = None,
    ) -> Scores:
        """Score every training sample for each of the `probes`. Positive means that the sample helps the probe.

        `by="alignment"` finds the samples that share a feature with a probe, and `by="removal"` ranks what dropping
        each would do. `measure(model, batch)` replaces `loss_fn` for the probes, and lower is better. With
        `probe_groups`, a group's row is the mean of its probes' rows. `top=k` keeps a row's k highest and lowest.
        """
        require_choice("by", by, ("alignment", "removal"))
        if top is not None:
            require_count("top", top)
        if probes is None or isinstance(probes, str):
            raise LPKError("query needs probes as a batch, a Dataset or a DataLoader.")
        if measure is not None and not callable(measure):
            raise LPKError(f"measure is a {type(measure).__name__}; it must be a function of (model, batch).")
        model, about, measure = self._model, self._store.description, self._loss_fn if measure is None else measure
        with model.in_use():
            model.require_frozen_unchanged()
            model.go_to(0)
            maker = FeatureMaker(model, measure, "probes", about.width, about.seed, self._budget)
            if self._loader is not None and needs_collating(maker.engine.sandbox, probes):
                probes = LoaderListener(self._loader).collating(probes)
            return self._scores(Probes(probes, probe_groups, measure, maker), maker, by, top and int(top))

    def _scores(self, probes: Probes, maker: FeatureMaker, by: str, top: int | None) -> Scores:
        about = self._store.description
        columns = about.samples if top is None else min(2 * top, about.samples)
        what = f"The scores of {about.samples} samples for {probes.rows} probes"
        remedy = "Keep only the strongest with top=, or group the probes with probe_groups."
        require_memory((8 if top is None else 16) * probes.rows * columns, what, remedy)
        values = torch.empty(probes.rows, columns, dtype=torch.float64, device="cpu")
        samples = in_order(probes.rows, columns) if top is None else torch.empty_like(values, dtype=torch.long)
        final = values.new_empty(probes.rows)
        # A row takes two features, and a shard's scores with their ids and the copies that choosing among them makes.
        each = 8 * about.width + 32 * (about.shard_size + (0 if top is None else columns))
        blocks, count = list(spans(probes.rows, each, self._budget.work)), len(about.checkpoints)
        total, inverse = probes.count * count + len(blocks) * about.samples, None
        with progress_bar(self._progress, "query", total=total, unit="sample") as bar:
            for rows in blocks:
                vectors, measured = probes.features(maker, rows, max(1, self._budget.work // each), bar.update)
                vectors, final[rows] = vectors.to(self._model.tracked.device), measured[:, 0]
                if by == "removal":
                    vectors = (inverse := inverse or self._inverse())(vectors)
                products = self._products(vectors, by, bar.update)
                if top is not None:
                    values[rows], samples[rows] = _extremes(products, top)
                    continue
                for span, block in products:
                    values[rows, span.start : span.stop] = block
        return Scores(values, samples, Query(by, top, about.samples, count, final), probes.measure_under)

    def _products(self, vectors: Tensor, by: str, advance: Callable[[int], object]) -> Iterator[tuple[range, Tensor]]:
        """Each shard's ids, and the scores of its samples for `vectors`: shape (vectors, samples), on the CPU."""
        for number, span in enumerate(self._store.description.spans):
            block = (vectors @ self._store.read("shard", number).vectors.to(vectors.device).float().T).cpu().double()
            yield span, block.mul_(self._statistics.strength[span.start : span.stop]) if by == "removal" else block
            advance(len(span))

    def _inverse(self) -> Inverse:
        """The inverse that `by="removal"` needs. The first such query makes it, and it is kept with the shards."""
        store = self._store
        if store.has("inverse"):
            try:
                return store.read("inverse")
            except LPKError as error:
                warnings.warn(f"{error} It is made again.", stacklevel=4)
        with progress_bar(self._progress, "inverse", total=store.description.samples, unit="sample") as bar:
            inverse = inverse_of(store, self._statistics.weights(), self._model.tracked.device, bar.update)
        try:
            store.write("inverse", 0, inverse)
        except DiskFull as error:
            warnings.warn(f"{error} Each query by removal must make it again.", stacklevel=4)
        return inverse

    def __repr__(self) -> str:
        about, folder = self._store.description, self._store.folder
        names = [Path(name).name for name in about.checkpoints]
        lines = [
            f"Index of {about.samples} samples at width {about.width}, in {folder or 'memory'}",
            f"  estimates from {len(names)} checkpoint{'s' * (len(names) != 1)}: {', '.join(names)}",
        ]
        if len(faulty := (~self._statistics.finite).nonzero()[:, 0]):
            lines.append(f"  not finite, and so scored 0: samples {some_of(faulty.tolist())}")
        return "\n".join(lines)


def statistics_of(index: Index) -> SampleStatistics:
    return index._statistics


def _extremes(products: Iterator[tuple[range, Tensor]], top: int) -> tuple[Tensor, Tensor]:
    """The `top` highest and lowest scores of each row, in falling order, and their samples. No sample comes twice."""
    kept: list[Tensor] = []
    for span, values in products:
        samples = in_order(len(values), len(span)) + span.start
        if kept:
            values, samples = torch.cat([kept[0], values], 1), torch.cat([kept[1], samples], 1)
        if values.shape[1] > 2 * top:
            highest = values.topk(top, sorted=False).indices
            lowest = values.scatter(1, highest, torch.inf).topk(top, largest=False, sorted=False).indices
            values, samples = (own.gather(1, torch.cat([highest, lowest], 1)) for own in (values, samples))
        kept = [values, samples]
    values, order = kept[0].sort(descending=True)
    return values, kept[1].gather(1, order)
