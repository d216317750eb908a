"""How notices reach every rank of a large group, in which each rank is linked to only a few.

It may import `collectives.algorithms` and what that may.
"""
