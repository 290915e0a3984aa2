"""Asking the selected plugins, and putting their steps in order."""
