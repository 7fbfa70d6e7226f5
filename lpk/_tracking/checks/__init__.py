"""Checking a step's shares against the optimizer's gradient, `loss_fn` and autograd. Start at `gradient_check.py`."""
