"""Plain PyTorch: the definition that the other back ends are tested against."""
