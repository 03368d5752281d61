"""MLflow runs, the registry, the pyfunc wrapper and resource sampling."""
