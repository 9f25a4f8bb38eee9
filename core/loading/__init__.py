"""How rows become batches: every column is kept, and no row counts twice."""
