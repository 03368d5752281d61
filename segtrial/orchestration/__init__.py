"""What Prefect flows and tasks share."""
