"""Recipes and targets: from YAML or Python values to a typed job."""

from trainctl.config.recipe import Recipe, load_recipe

__all__ = ["Recipe", "load_recipe"]
