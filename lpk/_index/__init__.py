"""The loss path kernel estimated from checkpoints alone. Start at `build.py`, and then read `index.py`."""
