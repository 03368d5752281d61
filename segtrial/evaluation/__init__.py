"""Metrics, tables and pictures of results. NumPy only."""
