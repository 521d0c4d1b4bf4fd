"""The modules that DETR and its relatives are made of, with the original's names and state dicts."""
