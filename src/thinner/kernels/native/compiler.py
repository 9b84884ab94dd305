from thinner.kernels.native.installer import *  # noqa: F403  MOVED
