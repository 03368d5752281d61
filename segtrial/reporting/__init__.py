"""Results for people to read: the HTML report, plots and tables."""
