"""Optional features, each turned from options into the objects that a seam takes."""
