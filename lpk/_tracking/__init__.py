"""From the user's training loop to step records. Start at `phases.py` and `loop.py`."""
