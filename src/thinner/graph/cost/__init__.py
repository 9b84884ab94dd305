"""What a model costs: parameters, MACs, bytes and measured time."""
