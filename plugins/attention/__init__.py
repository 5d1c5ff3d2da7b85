"""Attention over jagged batches, and T5's relative position bias."""
