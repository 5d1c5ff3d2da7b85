"""Removes padding, so that an encoder runs on packed tokens."""
