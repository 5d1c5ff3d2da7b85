"""`nn.EmbeddingBag`, which exporters write as a loop, becomes `jagged_embedding_bag`."""
