"""The HTTP server: each API is a thin adapter over the frontend's choices and deltas."""
