"""What many short trainings need to be comparable: a random state of their own, and losses measured alike."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, require_module
from lpk._isolation.model import TrackedModel
from lpk._isolation.randomness import others_rewound, torch_rewound
from lpk._isolation.sandbox import Sandbox
from lpk._samples.cutting import blaming_loss_fn, counted_losses, guessed
from lpk._samples.loading import each_batch
from lpk._torch.devices import as_current, devices_in_use


def require_seed(seed: object) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise LPKError(f"seed={seed!r} is out of range; pass a whole number of at least 0.")


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed torch, NumPy and Python from `keys`, and give the caller's random state back afterwards."""
    seed = int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])
    with torch_rewound(torch.device("cpu")), others_rewound(), ExitStack() as rewinds:
        torch.default_generator.manual_seed(seed)
        for device in devices_in_use():
            rewinds.enter_context(torch_rewound(device))
            with as_current(device):
                torch.get_device_module(device).manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def measured_losses(model: nn.Module, loss_fn: LossFn, data: Any, what: str) -> Tensor:
    """Each sample's loss in eval mode: float64 on the CPU, shape (samples,). `data` is a batch or a DataLoader."""
    require_module(model)
    sandbox = Sandbox(TrackedModel.of(model, dict(model.named_parameters())), loss_fn)

    def losses(batch: Any) -> Tensor:
        measure = torch.no_grad()(lambda isolated: counted_losses(isolated, guessed(batch, what)))
        with blaming_loss_fn(what):
            return sandbox.run(measure)

    return torch.cat(each_batch(sandbox, losses, data, what)).cpu().double()
