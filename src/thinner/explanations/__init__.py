"""Explanations of image classifiers: saliency masks, receptive fields and the concepts that units detect."""

from thinner.explanations.concepts import Concepts
from thinner.explanations.dissection import netdissect
from thinner.explanations.fields import empirical_rf
from thinner.explanations.masks import fgvis
from thinner.explanations.minimal import minimal_image

__all__ = ["Concepts", "empirical_rf", "fgvis", "minimal_image", "netdissect"]
