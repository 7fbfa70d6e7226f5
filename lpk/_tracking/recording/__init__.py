"""Turning tracked steps into a recording. Start at `recorder.py`."""
