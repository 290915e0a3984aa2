"""The frozen values that recipes, plugins and schedulers exchange."""
