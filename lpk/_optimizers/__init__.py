"""Each optimizer's step as a linear map of the gradient. Start at `Update`, in `preconditioner.py`."""

from lpk._optimizers import rules  # noqa: F401  (importing them registers them)
