"""Explanations of image classifiers: saliency masks, receptive fields and the concepts that units detect."""

from thinner.explanations.concepts import Concepts
from thinner.explanations.masks import fgvis, minimal_image
from thinner.explanations.units import empirical_rf, netdissect

__all__ = ["Concepts", "empirical_rf", "fgvis", "minimal_image", "netdissect"]
