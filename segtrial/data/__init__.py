"""Cases, NIfTI files, geometry, splits, the plan and the prepared cache. NumPy only."""
