"""What a client's `exec` runs on a node in the place of a program."""
