"""One short file per family of models."""
