"""Seeing the calls in which parameters meet samples. Start at `tracer.py`."""
