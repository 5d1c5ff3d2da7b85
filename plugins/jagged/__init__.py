"""Ops on jagged tensors: rows laid end to end, with offsets that mark each sequence."""
