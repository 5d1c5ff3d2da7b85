"""Puts an engine together from its graph, and runs it."""
