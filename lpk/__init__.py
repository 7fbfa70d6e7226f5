"""Loss path kernels: account for a PyTorch training run sample by sample."""

from lpk._errors import LPKError

__all__ = ["LPKError"]
