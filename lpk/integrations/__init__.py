"""Thin adapters that put a Tracker into a training framework: `lightning` and `huggingface`."""
