"""Derives the programs that generate from a model's plain forward pass."""
