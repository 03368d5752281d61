"""Train and fairly compare segmentation models for CT and MRI volumes."""

from segtrial import moved

moved.install()
