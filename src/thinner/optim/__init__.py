"""Optimizers that reach exact zeros, and the proximal operators that they apply."""

from thinner.optim.proximal import APG as APG
from thinner.optim.proximal import FISTA as FISTA
from thinner.optim.proximal import ISTA as ISTA
from thinner.optim.proximal import NAG as NAG
from thinner.optim.proximal import group_threshold as group_threshold
from thinner.optim.proximal import growl_threshold as growl_threshold
from thinner.optim.proximal import owl_threshold as owl_threshold
from thinner.optim.proximal import soft_threshold as soft_threshold
