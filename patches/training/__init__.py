"""What a trainer needs, which changes the weights of a running engine."""
