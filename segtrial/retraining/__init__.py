"""Retraining: the challenger, the gate that it must pass, and the scans that arrive in between."""
