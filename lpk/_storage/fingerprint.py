"""Digests that tell whether two runs had the same weights or the same probes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._storage.plain import raw_bytes, to_plain


def fingerprint(columns: Mapping[str, Iterable[Any]]) -> str:
    """A digest of each column's values end to end, so that it does not matter how a column is cut up."""
    digest = hashlib.sha256()
    for name in sorted(columns):
        digest.update(name.encode())
        _feed(digest, columns[name])
    return digest.hexdigest()


class RunningFingerprint:
    """A digest of columns that are given a piece at a time. Where they are cut does not matter."""

    def __init__(self) -> None:
        self._digests: dict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, columns: Mapping[str, Iterable[Any]]) -> None:
        for name, values in columns.items():
            _feed(self._digests[name], values)

    def __str__(self) -> str:
        return fingerprint({name: [digest.hexdigest()] for name, digest in self._digests.items()})


def _feed(digest: Any, values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            to_plain(value, lambda tensor: digest.update(raw_bytes(tensor).data))
        else:
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())


def weights_fingerprint(model: torch.nn.Module) -> str:
    return fingerprint({name: [tensor] for name, tensor in (*model.named_parameters(), *model.named_buffers())})
