"""What the plugins `nvidia` and `amd` share."""
