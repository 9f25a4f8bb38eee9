from overheads import without_overheads  # noqa: F401
