"""A trained model at work: the saved model, scan windows, and masks for whole scans."""
