"""thinner against what a user would pick instead, on nine pretrained models."""
