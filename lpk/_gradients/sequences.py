"""The sequences in a batch's data, as far as they show its length and which side is padded."""

import torch
from torch import Tensor

from lpk._gradients.batches import Batch, tensors


def marks_of(batch: Batch) -> Tensor:
    """A number for each element of each sample's sequence, the same in every batch: shape (samples, length).

    Sequences are rows of integers, such as token ids and masks, or else of vectors. With none the length is 0.
    """
    fields = [field for leaf in tensors(batch.data) if leaf.ndim > 1 for field in batch.samples_first(leaf)]
    fields = [field for field in fields if len(field) == batch.size]
    found = [field for field in fields if field.ndim == 2 and not field.is_floating_point()]
    found = found or [field.sum(2) for field in fields if field.ndim == 3]
    length = max((field.shape[1] for field in found), default=0)
    marks = torch.zeros(batch.size, length, dtype=torch.float64, device="cpu")
    return sum((field.to(marks) for field in found if field.shape[1] == length), marks)
