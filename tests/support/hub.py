"""Real models, from the hub."""

from nybble.checkpoint.files import fetch_weights, locate


def downloaded(name):
    """The folder that holds the whole model."""
    files = locate(name)
    fetch_weights(files, None)
    return files.folder
