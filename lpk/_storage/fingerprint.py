"""Digests that tell whether two runs had the same weights or the same probes."""

import hashlib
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
        for value in columns[name]:
            if isinstance(value, Tensor):
                to_plain(value, lambda tensor: digest.update(raw_bytes(tensor).data))
            else:
                digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()


def weights_fingerprint(model: torch.nn.Module) -> str:
    return fingerprint({name: [tensor] for name, tensor in (*model.named_parameters(), *model.named_buffers())})
