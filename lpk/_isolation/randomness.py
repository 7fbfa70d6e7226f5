"""Keeping lpk's own passes from using up the random numbers that training would have drawn."""

import functools
import random
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk import _torch
from lpk._restoring import Setting, restoring, with_settings

_T = TypeVar("_T")


def random_state(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    """An empty `state` changes nothing. Call it within `without_drawing`."""
    if not state:
        return
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        spare = torch.Generator(device)
        spare.set_state(state[1])
        _cuda_generator(device).graphsafe_set_state(spare)
    elif device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


def _cuda_generator(device: torch.device) -> torch.Generator:
    """Its state is only ever swapped for another. Writing to it would make cuDNN reseed the dropout of RNNs."""
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def rewinding(device: torch.device) -> Callable[[], None]:
    """A function that puts the generators of torch, NumPy and Python back to where they are now."""
    state, numpy_state, python_state = random_state(device), np.random.get_state(), random.getstate()

    def rewind() -> None:
        set_random_state(state, device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

    return rewind


def without_drawing(work: Callable[[], _T], device: torch.device) -> _T:
    """Beside another thread, NumPy's and Python's generators are not rewound: its numbers would repeat."""
    if device.type == "cuda":
        generator = _cuda_generator(device)
        on_a_copy = Setting(generator.graphsafe_set_state, generator.graphsafe_get_state(), generator.clone_state())
        return with_settings([on_a_copy], lambda: without_drawing(work, torch.device("cpu")))
    if threading.active_count() == 1:
        return restoring(rewinding(device), work)
    rewind_torch = functools.partial(set_random_state, random_state(device), device)
    return restoring(rewind_torch, lambda: with_settings(_torch.diverted_random_numbers(), work))
