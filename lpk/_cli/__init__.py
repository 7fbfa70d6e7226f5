"""The `lpk` command."""
