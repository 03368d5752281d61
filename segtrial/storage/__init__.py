"""What segtrial keeps on disk: versioned records, tables and the workspace."""
