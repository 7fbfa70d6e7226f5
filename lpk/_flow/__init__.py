"""Training by gradient flow, with the loss path kernel integrated along the solution. Start at `flow.py`."""
