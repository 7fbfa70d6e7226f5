"""What many short trainings need to be comparable: a random state of their own, and losses measured alike."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lpk._errors import LPKError
from lpk._gradients.batches import LossFn
from lpk._gradients.engine import Engine
from lpk._gradients.isolation import Sandbox, forked_randomness
from lpk._memory import DEFAULT_BUDGET


def require_seed(seed: object) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise LPKError(f"seed={seed!r} is out of range; pass a whole number of at least 0.")


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed torch, NumPy and Python from `keys`, and give the caller's random state back afterwards."""
    seed = int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])
    # Forking a GPU's generator starts CUDA on it, so only the one in use is forked.
    with forked_randomness(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def measured_losses(model: nn.Module, loss_fn: LossFn, data: Any, what: str) -> Tensor:
    """Each sample's loss in eval mode: float64 on the CPU, shape (samples,). `data` is a batch or a DataLoader."""
    if isinstance(data, Dataset):
        raise LPKError(f"{what} is a Dataset; wrap it in a DataLoader.")
    parameters = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    engine = Engine(Sandbox(model, parameters), loss_fn, DEFAULT_BUDGET)
    with engine.sandbox.isolated(), torch.no_grad():
        losses = [
            engine.losses(engine.batch(item, what)) for item in (data if isinstance(data, DataLoader) else [data])
        ]
    if not losses:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    return torch.cat(losses).cpu().double()
