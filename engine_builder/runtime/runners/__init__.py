"""The runners: for a whole graph, and for one with a packed core."""
