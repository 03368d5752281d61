"""From a split to a trained model: preparation, patches, the one loop, and a file for each method."""
