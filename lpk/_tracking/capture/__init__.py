"""Taking each sample's share from the user's own forward and backward pass. Start at `capture.py`."""
