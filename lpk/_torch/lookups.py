"""A global patch that gives embeddings their true derivative."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lpk._torch.patches import SharedPatch, replaced

_OPTION, _PLACE = "scale_grad_by_freq", 3  # in both of torch's functions


def _unscaled(function: Any, *args: Any, **kwargs: Any) -> Any:
    if unscaled_lookups.is_for_this_thread():
        kwargs.pop(_OPTION, None)
        args = tuple(False if place == _PLACE else value for place, value in enumerate(args))
    return function(*args, **kwargs)


@SharedPatch
def unscaled_lookups() -> Iterator[None]:
    """`scale_grad_by_freq` makes autograd's gradient depend on the rest of the batch. The threads inside ignore it."""
    with (
        replaced(torch, "embedding", partial(_unscaled, torch.embedding)),
        replaced(torch, "embedding_bag", partial(_unscaled, torch.embedding_bag)),
    ):
        yield
