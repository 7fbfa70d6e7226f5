"""Checking a step's shares against the optimizer's gradient, against `loss_fn` and against autograd."""
