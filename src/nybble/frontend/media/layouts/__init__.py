"""Lays an image or a video out as placeholder text and token grids, as each model family's processor does.

transformers' processors need the pixels first. Here a layout follows from a file's header, so /tokenize and the refusal
of a long prompt decode nothing.
"""
