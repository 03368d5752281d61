"""Train and fairly compare segmentation models for CT and MRI volumes."""
