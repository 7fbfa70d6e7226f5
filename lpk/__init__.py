"""Loss path kernels: account for a PyTorch training run sample by sample."""

from lpk import bounds, influence, nas, ntk, plot
from lpk._errors import LPKError
from lpk._flow.flow import gradient_flow
from lpk._gradients.kernel import loss_tangent_kernel
from lpk._path.updates import Update, register_update_rule
from lpk._replay import replay
from lpk._run.run import Run, load
from lpk._tracking.tracker import Tracker

__all__ = [
    "LPKError",
    "Run",
    "Tracker",
    "Update",
    "bounds",
    "gradient_flow",
    "influence",
    "load",
    "loss_tangent_kernel",
    "nas",
    "ntk",
    "plot",
    "register_update_rule",
    "replay",
]
