"""The user's training loop, and turning it into step records."""
