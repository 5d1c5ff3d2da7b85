"""The ways to run an engine's programs."""
