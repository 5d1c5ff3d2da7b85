"""Generation: the whole call, streaming, a soak, and pretrained models beside transformers."""
