"""Files, their formats and versions, and digests."""
