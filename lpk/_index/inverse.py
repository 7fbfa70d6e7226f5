"""(H + damping)^-1 for H = sum_i w_i f_i f_i^T, from a Nyström form of H that takes one pass over the shards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._index.store import Store
from lpk._storage.plain import stored_as

RANK, _DAMPING = 1024, 2.0
# An eigenvalue below this share of the largest is float32's rounding.
_ROUNDING = 1e-6


@stored_as("Inverse")
@dataclass(frozen=True)
class Inverse:
    """H is about `root` root^T. The columns of `root` are orthogonal, and their squared lengths are `eigenvalues`."""

    root: Tensor
    eigenvalues: Tensor
    damping: float

    def __call__(self, vectors: Tensor) -> Tensor:
        """(H + damping)^-1 times each of the `vectors`, shape (count, width)."""
        root = self.root.to(vectors)
        along = (vectors @ root) / (self.eigenvalues + self.damping).float().to(vectors)
        return torch.addmm(vectors, along, root.T, alpha=-1).div_(self.damping)


def inverse_of(store: Store, weights: Tensor, device: torch.device, advance: Callable[[int], object]) -> Inverse:
    """The inverse for the features in `store` and their `weights`. `advance` hears how many samples were just read."""
    basis = torch.linalg.qr(_drawn(store, weights).T).Q.to(device)
    product = torch.zeros_like(basis)  # H times the basis
    for number, span in enumerate(store.description.spans):
        vectors = store.read("shard", number).vectors.to(device).float()
        product.addmm_(vectors.T, (vectors @ basis).mul_(weights[span.start : span.stop, None].float().to(device)))
        advance(len(span))
    values, directions = torch.linalg.eigh((basis.T @ product).cpu().double())
    del basis
    kept = values > _ROUNDING * values[-1]
    root = product.cpu() @ (directions[:, kept] / values[kept].sqrt()).float()
    del product
    eigenvalues, directions = torch.linalg.eigh((root.T @ root).double())
    # What the form leaves out of H is taken to be as strong as the weakest direction in it.
    least = float(eigenvalues[0].clamp(min=0)) if kept.all() else 0.0
    return Inverse(root @ directions.float(), eigenvalues.clamp(min=0), _DAMPING + least)


def _drawn(store: Store, weights: Tensor) -> Tensor:
    """The features of up to `RANK` different samples, drawn in proportion to their `weights`: shape (rank, width)."""
    description = store.description
    waits = np.random.RandomState(description.seed).exponential(size=len(weights))
    rank = min(RANK, description.width, int((weights > 0).sum()))
    ids = (weights / torch.from_numpy(waits)).topk(rank).indices.sort().values
    drawn, shards = (
        torch.empty(rank, description.width, dtype=torch.float32, device="cpu"),
        ids // description.shard_size,
    )
    for number in shards.unique().tolist():
        drawn[shards == number] = (
            store.read("shard", number).vectors[ids[shards == number] % description.shard_size].float()
        )
    return drawn
