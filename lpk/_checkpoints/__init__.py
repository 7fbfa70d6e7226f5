"""Checkpoints that others wrote: finding them, reading them, and matching their keys. Start at `checkpoint.py`."""
