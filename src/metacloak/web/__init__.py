"""The page of `metacloak serve`, a thin consumer of the API."""
