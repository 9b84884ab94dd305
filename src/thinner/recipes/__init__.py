"""Recipes: TOML files that chain the verbs."""

from thinner.recipes.runner import run as run
