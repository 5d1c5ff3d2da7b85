"""Turns the stored results into the tables and the chart of the docs."""
