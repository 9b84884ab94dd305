"""Dynamic inference: methods that let a trained model decide, for each input, how much of it runs."""

from thinner.dynamic import blocks, cascade, channels, dcn, exits, pixels  # noqa: F401 (they register)
