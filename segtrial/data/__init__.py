"""Scans on disk as arrays: formats, layouts, geometry, labels, splits and the cache. NumPy only."""
