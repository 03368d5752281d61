"""Window placement, blending, the predictor and the saved model."""
