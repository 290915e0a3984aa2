"""One attempt on one node: its workers and services."""
