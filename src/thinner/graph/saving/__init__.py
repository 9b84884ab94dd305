"""The parts of saving and loading: a folder's files, the state beside the weights, and the probe."""
