"""Programs that reach the nodes as text, inside a step or wrapper that needs them.

They import nothing of the agent's, and are left out of its zipapp.
"""
