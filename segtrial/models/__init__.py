"""Trained models: the card, saving and loading, ONNX, and other people's models."""
