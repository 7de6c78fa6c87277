"""From labels to their objects: tables, meshes and skeletons."""
