"""Nybble: an inference server and library for 4-bit and 8-bit language models."""
