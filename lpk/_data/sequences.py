"""The sequences in a batch's data, as far as they show its length and which side is padded."""

import torch
from torch import Tensor

from lpk._data.batches import Batch, leaves

PADDING = -torch.inf


def sequence_marks(batch: Batch) -> Tensor:
    """A number for each element of each sample's sequence, the same in every batch: shape (samples, length).

    Sequences are rows of integers, such as token ids, or else of vectors. With none the length is 0. What an
    "attention_mask" leaves out is marked as PADDING.
    """
    named = [(path, leaf) for path, leaf in leaves(batch.data) if isinstance(leaf, Tensor) and leaf.ndim > 1]
    fields = {path: field for path, leaf in named for field in batch.samples_first(leaf) if len(field) == batch.size}
    found = [field for field in fields.values() if field.ndim == 2 and not field.is_floating_point()]
    found = found or [field.sum(2) for field in fields.values() if field.ndim == 3]
    length = max((field.shape[1] for field in found), default=0)
    marks = torch.zeros(batch.size, length, dtype=torch.float64, device="cpu")
    places = torch.arange(length).to(marks).expand_as(marks)  # position ids, which do not move with the sample
    for field in found:
        if field.shape == marks.shape and not (own := field.cpu().to(marks)).equal(places):
            marks = marks + own
    for path, field in fields.items():
        if path[-1:] == ("attention_mask",) and field.shape == marks.shape:
            marks = marks.masked_fill(field.cpu() == 0, PADDING)
    return marks
