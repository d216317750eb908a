"""How notices reach every rank of a large group, in which each rank is linked to only a few."""
