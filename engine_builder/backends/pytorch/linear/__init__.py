"""The ways to hold and multiply the weight of a linear layer."""
