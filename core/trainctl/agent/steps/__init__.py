"""The Plan's steps, and what they make."""
