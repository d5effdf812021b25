"""The `nybble` command."""
