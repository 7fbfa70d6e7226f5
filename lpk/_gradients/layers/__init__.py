"""Closed forms for the per-sample gradients of each kind of layer."""
