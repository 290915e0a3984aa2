"""The program that runs a Plan on each node.

It is shipped alone as a zipapp, so it uses relative imports and Python 3.8's standard library.
"""
