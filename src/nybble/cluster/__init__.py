"""Starts, joins and watches the ranks: in this process, as children, or on Ray."""
