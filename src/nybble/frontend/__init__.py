"""Text on both sides of the engine: requests become checked tokens, and tokens become text again."""
