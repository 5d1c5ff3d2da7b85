"""Requests as NumPy arrays: validated, planned, merged and split. Nothing here imports PyTorch."""
