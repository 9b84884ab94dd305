"""What a model costs in parameters, MACs or energy, as a function of its widths."""
