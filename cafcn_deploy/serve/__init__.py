"""HTTP and the live view."""
