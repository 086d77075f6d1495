"""Cuts a large picture into bands. Fresh memory for a whole copy would cost more than the work done in it."""

_BYTES = 1 << 19


def bands(height: int, row_bytes: int) -> list[slice]:
    """Runs of rows that each fit a core's cache."""
    step = max(1, _BYTES // row_bytes)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]
