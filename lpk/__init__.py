"""Loss path kernels: account for a PyTorch training run sample by sample."""

from lpk._errors import LPKError
from lpk._gradients.kernel import loss_tangent_kernel

__all__ = ["LPKError", "loss_tangent_kernel"]
