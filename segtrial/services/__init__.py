"""Local servers and deployments."""
