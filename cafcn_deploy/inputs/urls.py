"""Names a URL without any part that could hold a key."""

import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]*)?")
_WITHOUT_SCHEME = re.compile(r".*(://|:.*@|\?.*=)|[\w.-]{2,}:|[\w-]+(\.[\w-]+)+/", re.DOTALL)


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text.strip()))


def resembles_url(text: str) -> bool:
    """Whether text that names no file may be a mistyped URL, such as `admin:secret@cam/line`."""
    return bool(_WITHOUT_SCHEME.match(text))


def redact(url: str) -> str:
    """The scheme and the host. Where the host is in doubt, the scheme alone: people paste passwords unescaped."""
    found = _SCHEME.match(url.strip())
    scheme = found[0].lower() if found else ""
    authority, *rest = re.split(r"[/?#]", url.strip()[len(scheme) :], maxsplit=1)
    host = _HOST.fullmatch(authority.rpartition("@")[2])
    return scheme + (host[1] if host and "@" not in "".join(rest) else "...")
