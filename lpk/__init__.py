"""Loss path kernels: account for a PyTorch training run sample by sample."""

from lpk import bounds, influence, losses, nas, ntk, plot, removal
from lpk._errors import LPKError
from lpk._flow.flow import gradient_flow
from lpk._index.build import build_index
from lpk._index.index import Index
from lpk._index.scores import Scores
from lpk._load import load
from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import register_update_rule
from lpk._replay import replay
from lpk._run.run import Run
from lpk._samples.tangent_kernel import loss_tangent_kernel
from lpk._tracking.tracker import Tracker

__all__ = [
    "Index",
    "LPKError",
    "Run",
    "Scores",
    "Tracker",
    "Update",
    "bounds",
    "build_index",
    "gradient_flow",
    "influence",
    "load",
    "loss_tangent_kernel",
    "losses",
    "nas",
    "ntk",
    "plot",
    "register_update_rule",
    "removal",
    "replay",
]
