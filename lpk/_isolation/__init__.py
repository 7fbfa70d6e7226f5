"""Running the user's model for lpk's own purposes without touching it. Start at `sandbox.py`."""
