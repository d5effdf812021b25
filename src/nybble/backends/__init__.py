"""The operations that models are made of, once for each kind of device."""
