"""Back ends: the runtimes that serve a model, the files that they take, and how long models take in them."""

from thinner.backends.backend import BACKENDS, Artifact, Backend, BuildOptions
from thinner.backends.resolve import RuntimeSpec, read_backend
from thinner.backends.saved import load_artifact

__all__ = ["BACKENDS", "Artifact", "Backend", "BuildOptions", "RuntimeSpec", "load_artifact", "read_backend"]
