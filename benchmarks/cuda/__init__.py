"""Checks and times the CUDA back end. It needs neither the HTTP stack nor an installed Nybble."""
