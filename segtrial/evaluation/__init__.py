"""How well a mask matches its reference: metrics, scores and pictures. NumPy only."""
