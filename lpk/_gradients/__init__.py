"""Per-sample gradients at fixed weights: how they are captured, kept and multiplied. Start at `engine.py`."""
