"""The ways to shrink a model. Each is a `Transform` in its own file or folder here."""

from thinner.transforms.transform import TRANSFORMS, Transform

__all__ = ["TRANSFORMS", "Transform"]
