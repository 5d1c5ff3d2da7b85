"""Admits, batches and runs requests. Nothing here knows which transport a request came by."""
