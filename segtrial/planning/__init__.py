"""The choice of grid, patch, batch and network for a data set and a budget."""
