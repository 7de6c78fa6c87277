"""Centre lines of objects: the value, its files, and how labels become it."""
