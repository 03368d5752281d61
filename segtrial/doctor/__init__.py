"""`segtrial doctor`: what this machine has, and whether training and prediction work on it."""
