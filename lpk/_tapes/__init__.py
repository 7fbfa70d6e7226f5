"""Recording the tensor operations of a function once, and running only those afterwards. Start at `cache.py`."""
