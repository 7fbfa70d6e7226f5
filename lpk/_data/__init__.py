"""Batches and loaders as users have them, and the ids of their samples. Start at `batches.py`."""
