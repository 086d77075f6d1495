"""Receives multipart requests into memory, within the limits."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import python_multipart  # noqa: F401 (Starlette would miss it only at the first request)
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.photos import read_header
from cafcn_deploy.serve.limits import Limits
from cafcn_deploy.serve.responses import Refusal

_LONGEST_TEXT = 1024


class Upload(NamedTuple):
    """One uploaded file. Its name is only ever repeated to the client."""

    name: str
    data: bytes

    def check(self, megapixels: int) -> None:
        """Raise `InputError` if it is no picture, or too large a one. It is not decoded."""
        try:
            width, height = read_header(self.data).size
        except InputError as error:
            raise self.named(error) from error
        if width * height > megapixels * 10**6:
            raise InputError(f"{self.name}: {width}×{height} is over the limit of {megapixels} MP (--max-megapixels)")

    def named(self, error: InputError) -> InputError:
        """The reader's error, with this file's name."""
        return InputError(f"{self.name}: " + re.sub(r"^a (photo of \d+ bytes|reference): ", "", str(error)))


@dataclass(frozen=True)
class Form:
    """A request's fields, each of which may repeat."""

    files: defaultdict[str, list[Upload]]
    texts: defaultdict[str, list[str]]


class _Parser(MultiPartParser):
    """Starlette's would hand over a form that is cut off as if it were whole."""

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


class Uploads:
    """The queue's door. It is used from the server's thread alone."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._bytes = limits, 0
        self.under_way = 0

    @asynccontextmanager
    async def receive(self, request: Request, files: tuple[str, ...], texts: tuple[str, ...]) -> AsyncIterator[Form]:
        """Yield a form of these fields. The request holds its place in the queue until the block ends."""
        limits, received = self._limits, 0
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise Refusal(415, "send multipart/form-data, as `curl -F photos=@photo.jpg` does")
        self._check_size(int(request.headers.get("content-length", 0)))
        if self.under_way >= limits.queue:
            raise _busy(f"{limits.queue} requests are under way (--max-queue)")

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal received
            async for chunk in request.stream():
                received += len(chunk)
                self._bytes += len(chunk)
                self._check_size(received)
                if self._bytes > limits.queue_mb * 10**6:
                    raise _busy(f"{limits.queue_mb} MB of uploads are under way")
                yield chunk

        self.under_way += 1
        try:
            yield await self._parse(request, chunks(), files, texts)
        finally:
            self.under_way -= 1
            self._bytes -= received

    async def _parse(
        self, request: Request, chunks: AsyncGenerator[bytes, None], files: tuple[str, ...], texts: tuple[str, ...]
    ) -> Form:
        limits = self._limits
        too_many = Refusal(413, f"a request may hold {limits.photos} photos (--max-photos)")
        parser = _Parser(request.headers, chunks, max_files=2 * limits.photos, max_part_size=_LONGEST_TEXT)
        parser.spool_max_size = limits.upload_mb * 10**6
        try:
            fields = await asyncio.wait_for(parser.parse(), limits.upload_seconds)
        except asyncio.TimeoutError:
            raise Refusal(408, f"the upload took more than {limits.upload_seconds} s") from None
        except MultiPartException as error:
            if error.message.startswith("Too many files"):
                raise too_many from None
            raise Refusal(400, f"the form cannot be read: {error.message} Send each photo as a file.") from None
        if not parser.is_whole:
            raise Refusal(400, "the form is cut off before its last boundary")
        form = Form(defaultdict(list), defaultdict(list))
        for key, value in fields.multi_items():
            if key not in files + texts:
                raise Refusal(400, f"there is no field {key!r}; there are {', '.join(files + texts)}")
            if isinstance(value, str) and key in files:
                raise Refusal(400, f"`{key}` must be files, as in `-F {key}=@FILE`; this server reads no path or URL")
            if isinstance(value, str):
                form.texts[key].append(value)
                continue
            with value.file as file:
                if key in texts:
                    raise Refusal(400, f"`{key}` must be text, not a file")
                form.files[key].append(Upload(value.filename or str(len(form.files[key])), file.read()))
        if not form.files["photos"]:
            raise Refusal(400, "send at least one file in the field `photos`")
        if len(form.files["photos"]) > limits.photos:
            raise too_many
        return form

    def _check_size(self, size: int) -> None:
        if size > self._limits.upload_mb * 10**6:
            raise Refusal(413, f"a request may hold {self._limits.upload_mb} MB (--max-upload-mb)")


def _busy(reason: str) -> Refusal:
    return Refusal(503, f"busy: {reason}; try again", {"Retry-After": "1"})
