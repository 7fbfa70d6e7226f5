"""The probes' mean gradients along one step. Start at `integrator.py`."""
