"""Cosines between the probes' gradients and those of a training set, which is read a batch at a time."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lpk._data.batches import Batch, LossFn
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError, NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients
from lpk._interrupts import interruptible
from lpk._isolation.own_work import own_work
from lpk._isolation.randomness import without_drawing
from lpk._isolation.values import PRESENT
from lpk._memory import require_memory
from lpk._path.ledger.table import grown, zeros
from lpk._progress import progress_bar
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.cutting import BATCH_SIZE, Cutter, guessed
from lpk._samples.loading import batch_or_loader, needs_collating
from lpk._samples.numbering import numbered_batches
from lpk._samples.sample_set import SampleSet
from lpk._weights import working_dtype


def alignment(
    model: nn.Module,
    loss_fn: LossFn,
    probes: Any,
    train: Any,
    *,
    memory_budget: int | None = None,
    progress: bool = True,
) -> Tensor:
    """The cosines of each probe's loss gradient with each training sample's, at the present weights, in eval mode.

    Float64 on the CPU, shape (m, n). Positive means that a step on the sample lowers the probe's loss; a gradient
    that vanishes gives 0. `train` is a batch, a Dataset or a DataLoader. It is read in the dataset's order, whatever
    the loader's, so that column i is sample i of a `Run`.
    """
    engine = Engine.of(model, loss_fn, memory_budget)
    train = batch_or_loader(engine.sandbox, train, BATCH_SIZE)
    if isinstance(train, DataLoader) and needs_collating(engine.sandbox, probes):
        probes = LoaderListener(train).collating(probes)
    with own_work(engine.model.device), without_drawing(engine.model.device), interruptible():
        of_probes = GradientsAtWeights(SampleSet(engine, probes, "probes"), PRESENT, engine.budget.point(points=1))
        return _cosines(of_probes, train, progress)


def _cosines(probes: GradientsAtWeights, train: Any, progress: bool) -> Tensor:
    engine, rows = probes.samples.engine, probes.samples.size
    if isinstance(train, DataLoader):
        size = len(train.dataset) if isinstance(train.dataset, Sized) else 0  # a stream must first be read
    else:
        size = guessed(train, "train").size
    what = f"The alignment of {rows} probes with {size} samples"
    require_memory(16 * rows * size, what, "Pass fewer probes at a time.")
    probe_norms = torch.cat([_norms(gradients, engine) for gradients in probes.gradients()])
    if probe_norms.isnan().any():
        raise NotFinite(f"The gradient of probe {int(probe_norms.isnan().nonzero()[0])} is NaN or infinite.")
    table, count, cutter = zeros(size, rows), 0, Cutter(engine, "train")
    pieces = (
        (ids[own], piece)
        for ids, batch in _batches(cutter, train)
        for own, piece in cutter.pieces(batch, cutter.length(batch))  # so few that their gradients fit the budget
    )
    with progress_bar(progress, "alignment", total=size or None, unit="sample") as bar:
        for ids, batch in pieces:
            gradients = engine.gradients(batch)[1]
            if (norms := _norms(gradients, engine)).isnan().any():
                raise NotFinite(f"The gradient of training sample {int(ids[norms.isnan()][0])} is NaN or infinite.")
            products = [gradients.products(block, None, engine.max_elements) for block in probes.gradients()]
            table = grown(table, count := max(count, int(ids.max()) + 1))
            table[ids] = torch.cat(products, 1).cpu().double() / norms[:, None] / probe_norms
            bar.update(len(ids))
    if not count:
        raise LPKError("train is empty; it needs at least one sample.")
    return table[:count].T.contiguous().clamp_(-1, 1)


def _norms(gradients: Gradients, engine: Engine) -> Tensor:
    """Each gradient's norm: infinite, for a cosine of 0, where its square underflows; NaN where it is not finite."""
    norms = gradients.norms(engine.max_elements)
    limits = [torch.finfo(working_dtype(parameter.dtype)) for parameter in engine.model.parameters.values()]
    smallest = max((limit.tiny / limit.eps) ** 0.5 for limit in limits)
    return norms.masked_fill(norms.isinf(), torch.nan).masked_fill(norms < smallest, torch.inf)


def _batches(cutter: Cutter, train: Any) -> Iterator[tuple[Tensor, Batch]]:
    if isinstance(train, DataLoader):
        return numbered_batches(cutter, LoaderListener(train).in_order(), "train")
    batch = cutter.sized(train)
    return iter([(torch.arange(batch.size, device="cpu"), batch)])
