"""Runs jobs, times them and records their results."""
