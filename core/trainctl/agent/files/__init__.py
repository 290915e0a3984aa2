"""The code, the output folder and what a node leaves there."""
