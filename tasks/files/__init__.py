"""Readers from files as people save them to Arrow batches. They import neither torch nor datasets."""
