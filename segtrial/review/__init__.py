"""Review predicted masks: the decisions, the app in the browser, and the protocol for 3D Slicer."""
