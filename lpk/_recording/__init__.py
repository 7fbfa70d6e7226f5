"""Recordings on disk: writing them, reading them, and running their steps again. Start at `writer.py`."""
