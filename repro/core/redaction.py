"""Removes passwords and tokens from text that is stored or printed."""

import os
import re

_MASK = "***"
_USERINFO = re.compile(r"(?<=://)(?:[^/\s:]+:(?!\d+/)\S*|[^/\s]*)@")
# HTTP libraries also quote a URL without its host, as in "url: /model.pt?token=…".
_QUERY = re.compile(r"""(://[^\s?#'"]*|/[^\s?'"]*(?=\?\S*=))([?#])([^\s'"]*[^\s'".,;:)])""")
# These select a public file on Google Drive and heiBOX, where a user may have to fetch it manually.
_PUBLIC_PARAMETER = re.compile(r"(id|dl|export)=[\w-]*")
_SECRET_NAME = r"(?:pass(?:word|wd|phrase)|pwd|secret|token|credentials?|(?:api|access)[ _-]?key)"
_SECRET_PATTERNS = (  # the first group is kept
    r"(?i)((?:authorization|cookie)['\"]?\s*[:=]\s*)[^\n]+",
    r"(?i)(\bbearer\s+)[^\s'\"]+",
    rf"""(?i)({_SECRET_NAME}(?:[_-]\w+)?['"]?(?:\s*[:=]\s*|\s+is\s+|\s+))('.*?'|".*?"|\S+)""",
    r"(\b)(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|AKIA)[\w-]{8,}",
    r"((?<![\w/.+-]))(?=[\w+-]*\d)(?=[\w+-]*[A-Za-z])[\w+-]{24,}=*",
)
_MIN_SECRET_LENGTH = 6


def strip_url(text: str) -> str:
    """Reduce a URL to its scheme, host and port, because any other part may be a credential.

    Text that contains no URL is returned unchanged.
    """
    if "://" not in text:
        return text
    # A later "@" suggests an unescaped "/" in a password, so the host is then unknown.
    match = re.fullmatch(r"(\w+://)(?:[^/?#]*@)?([\w.:\[\]-]+)(?:[/?#][^@]*)?", text)
    return f"{match[1]}{match[2]}/..." if match else "https://unknown/..."


def redact_urls(text: str) -> str:
    """Remove the user name and password from each URL in `text`, and mask its query."""

    def mask_query(match: re.Match[str]) -> str:
        parameters = (p if _PUBLIC_PARAMETER.fullmatch(p) else _MASK for p in match[3].split("&"))
        return match[1] + match[2] + "&".join(parameters)

    return _QUERY.sub(mask_query, _USERINFO.sub("", text))


def is_secret_name(name: str) -> bool:
    """Return whether `name` ends like that of a credential, as `hf_token` does."""
    return bool(re.search(f"(?i){_SECRET_NAME}$", name))


def redact_secrets(text: str) -> str:
    """Redact the URLs of an arbitrary exception message, and whatever resembles a credential."""
    text = re.sub(r"""\w+://[^\s'"]+""", lambda match: strip_url(match[0]), redact_urls(text))
    for name, value in os.environ.items():
        is_secret = re.search(f"(?i){_SECRET_NAME}|_KEY$", name) and not name.endswith("PWD")
        if is_secret and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, _MASK)
    for pattern in _SECRET_PATTERNS:
        text = re.sub(pattern, rf"\1{_MASK}", text)
    return text
