"""What `serve` refuses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The most that one request may hold, and that the server takes on."""

    upload_mb: int = 64
    photos: int = 256
    megapixels: int = 64
    queue: int = 64
    """Requests that are being received, are waiting or are running."""
    objects: int = 100
    upload_seconds: int = 60

    @property
    def queue_mb(self) -> int:
        """The uploads of all the requests in the queue, which are held in memory."""
        return 8 * self.upload_mb
