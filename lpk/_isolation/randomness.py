"""Keeping lpk's own passes from using up the random numbers that training would have drawn."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lpk._interrupts import uninterrupted
from lpk._torch.patches import diverted_random_numbers

_CPU = torch.device("cpu")


def random_state(device: torch.device) -> list[Tensor]:
    """The state of torch's generator for the CPU and, if it is another, of that for `device`."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.default_generator.get_state(), *on_device]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    """Go to a `random_state`; an empty one changes nothing. Call it within `without_drawing`."""
    if not state:
        return
    torch.default_generator.set_state(state[0])
    if device.type == "cuda":
        spare = torch.Generator(device)
        spare.set_state(state[1])
        _cuda_generator(device).graphsafe_set_state(spare)
    elif device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


def _cuda_generator(device: torch.device) -> torch.Generator:
    """Its state is only ever swapped for another. Writing to it would make cuDNN reseed the dropout of RNNs."""
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


class torch_rewound:
    """A block after which torch's generators for the CPU and for `device` are as they were before."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._rewound = device, _CPU if device.type == "cuda" else device

    def __enter__(self) -> None:
        self._state = random_state(self._rewound)
        if self._device.type == "cuda":
            self._users = (generator := _cuda_generator(self._device)).graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())

    def __exit__(self, *exception: object) -> None:
        set_random_state(self._state, self._rewound)
        if self._device.type == "cuda":
            _cuda_generator(self._device).graphsafe_set_state(self._users)


@contextmanager
def without_drawing(device: torch.device) -> Iterator[None]:
    """A block after which the generators of torch, NumPy and Python go on as if it had not run.

    Beside another thread, NumPy's and Python's are not rewound, since that thread's numbers would repeat.
    """
    others = others_rewound() if threading.active_count() == 1 else diverted_random_numbers()
    with uninterrupted(), torch_rewound(device), others:
        yield


def others_state() -> tuple[object, ...]:
    """The state of NumPy's and Python's generators, in a form that can be compared."""
    _, keys, *place = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *place


class others_rewound:
    """A block after which NumPy's and Python's generators are as they were before."""

    def __enter__(self) -> None:
        self._numpy_state, self._python_state = np.random.get_state(), random.getstate()

    def __exit__(self, *exception: object) -> None:
        np.random.set_state(self._numpy_state)
        random.setstate(self._python_state)
