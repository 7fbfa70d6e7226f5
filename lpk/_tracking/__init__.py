"""From the user's training loop to step records. Start at `loop.py`."""
