"""rlmlog as a storage layer: `Session`, for callers whose own agent does the work."""
