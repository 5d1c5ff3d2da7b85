"""Facts about a graph. Nothing here changes what one computes."""
