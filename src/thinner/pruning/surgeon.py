from thinner.pruning.channels import *  # noqa: F403  MOVED
