"""Where an endpoint is, and the key for it. No error here repeats either: both may hold a secret."""

import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import quote

import httpx

from extractlab.errors import InputError

KEY_VARIABLE = "EXTRACTLAB_API_KEY"
_EXAMPLES = "such as http://127.0.0.1:8000 or http://127.0.0.1:8000/v2/models/NAME"
# A gateway may put a path of its own before the protocol's, and that may hold "/v2" too.
_MODEL_PATH = re.compile(r"(.*)/v2/models/([^/]+(?:/versions/[^/]+)?)(?:/infer)?")


@dataclass(frozen=True)
class EndpointAddress:
    """The URLs of an Open Inference Protocol server, and of one of its models."""

    server: str  # the URL of the server's metadata, which ends in /v2
    model: str | None  # the URL of a model's, if the user named one

    def of_model(self, name: str) -> str:
        """Return the URL of the server's model called `name`."""
        return f"{self.server}/models/{quote(name, safe='', errors='replace')}"

    @property
    def is_loopback(self) -> bool:
        host = httpx.URL(self.server).host.rstrip(".")
        try:
            number = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host.endswith(".localhost")
        number = getattr(number, "ipv4_mapped", None) or number
        return number.is_loopback or number.is_unspecified


def parse_address(text: str) -> EndpointAddress:
    """Parse the value of --url: a server's root, a model's URL, or that with /infer."""
    try:
        url = httpx.URL(text.strip())
        valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise InputError(f"--url must be an http or https URL, {_EXAMPLES}.")
    if url.userinfo or url.query or url.fragment:
        raise InputError(
            "--url must hold no user name, password, query or fragment: other users of a machine can read a "
            f"command line. Put the key in {KEY_VARIABLE}."
        )
    origin, path = f"{url.scheme}://{url.netloc.decode()}", url.raw_path.decode().rstrip("/?")
    if found := _MODEL_PATH.fullmatch(path):
        return EndpointAddress(f"{origin}{found[1]}/v2", f"{origin}{found[1]}/v2/models/{found[2]}")
    return EndpointAddress(f"{origin}{path.removesuffix('/v2')}/v2", None)


def read_key() -> str | None:
    """Return the API key in the environment, or None if there is none."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{KEY_VARIABLE} holds a character that HTTP cannot carry. Set it to the key alone, in ASCII."
        )
    return key or None
