"""Starts and watches the engine: in this process, or in a child."""
