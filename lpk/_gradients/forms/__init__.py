"""How per-sample gradients are held and multiplied. Start at `terms.py`."""
