"""Settings of the HTTP server."""

import re
from ipaddress import ip_address
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator

from ripieno.settings.section import Section

_ADDRESS_PATTERN = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")
_TOKEN_PATTERN = re.compile(r"[!-~]{1,1024}")
_PORT_COUNT = 2**16


class HttpSettings(Section):
    """The listen address, authentication and readiness behaviour of the HTTP server."""

    address: str = "127.0.0.1:8080"
    """Listen address, as `HOST:PORT`. A non-loopback host requires `token`."""
    token: SecretStr | None = None
    """If set, all requests except the probes require the header `Authorization: Bearer TOKEN`."""
    max_stale_seconds: float | None = Field(None, ge=5)
    """Model staleness above which a ranker or server responds with 503. If unset, there is no limit."""
    drain_seconds: float = Field(5, ge=0, le=10)
    """How long a server continues to respond after a stop signal, while `/readyz` fails."""

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str) -> str:
        if not (match := _ADDRESS_PATTERN.fullmatch(address)) or int(match[2]) >= _PORT_COUNT:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080")
        return address

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        # A secret read from a file often ends with a newline.
        if not _TOKEN_PATTERN.fullmatch(text := token.get_secret_value().strip()):
            raise ValueError("must be 1 to 1024 ASCII characters, without spaces")
        return SecretStr(text)

    @model_validator(mode="after")
    def _require_token_unless_loopback(self) -> Self:
        if self.token is None and not is_loopback(self.host):
            raise ValueError(
                f"{self.address} is not a loopback address, so it requires a token. "
                "Set RIPIENO_HTTP_TOKEN to a long random string"
            )
        return self


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or `localhost`. No DNS lookup is made."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
