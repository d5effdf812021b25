"""Finds a model's files, and reads every stored format into the forms of `nybble.core.weights`."""
