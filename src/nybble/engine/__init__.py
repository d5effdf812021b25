"""Decides which tokens of which requests each step computes, and in which blocks of the cache. No tensors here."""
