"""Figures of a run. Each function draws on the matplotlib axes `ax`, or on a new figure, and returns the axes."""

from lpk.plot._run_figures import bound, equivalence, kernel, ledger, residual
from lpk.plot._sample_figures import samples, tokens

__all__ = ["bound", "equivalence", "kernel", "ledger", "residual", "samples", "tokens"]
