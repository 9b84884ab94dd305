from thinner.kernels.convolutions import *  # noqa: F403  MOVED
