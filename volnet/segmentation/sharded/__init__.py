"""The stage "graph" as many steps of bounded tasks, with the labels that one task would give.

The blocks are grouped into cells, which are the leaves of a `tree`. A cell has the regions that its voxels
or contacts name. Whatever concerns several cells is settled in one of two ways:

    sweeps      regions unite or merge in each cell, and what is left open goes up the tree
    exchange    rows go to the task that owns their key, and its answers go back

`pipeline` puts the steps in order, and `planning` chooses the tree.
"""
