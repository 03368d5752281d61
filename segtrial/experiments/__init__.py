"""Runs and what is concluded from them: their folders, comparisons, window tuning and retraining."""
