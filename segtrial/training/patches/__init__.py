"""Training patches: where they are drawn, and how they are augmented."""
