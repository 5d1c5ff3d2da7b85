"""Several front-end processes that take the requests, around one that owns the engines."""
