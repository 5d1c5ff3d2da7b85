"""How the weight of a linear layer is held and multiplied."""
