"""Authorization. Scores by customer id reveal purchase history, so access is denied by default."""

import hmac
from functools import lru_cache

from streamnb_kafka.config import TOKEN_VARIABLES, ServeSettings, is_loopback
from streamnb_kafka.http.schemas import HttpError

PUBLIC, STOREFRONT, ADMIN = range(3)  # each access level includes the lower ones
_PROXY_HEADERS = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-proto x-real-ip".split()
)


@lru_cache(maxsize=64)
def _is_loopback_header(host_header: bytes) -> bool:
    text = host_header.decode("latin-1")
    host, _, port = text.rpartition(":")
    return is_loopback(host if host and port.isdigit() else text)


class AccessPolicy:
    """Raises ConfigError if `settings` would expose purchase histories."""

    def __init__(self, settings: ServeSettings) -> None:
        settings.check_access()
        self.allowed_origins = {origin.rstrip("/") for origin in settings.allow_origins}
        self._is_loopback = is_loopback(settings.host)
        tokens = zip((STOREFRONT, ADMIN), settings.get_tokens(), strict=True)
        self._tokens = {level: token.encode() for level, token in tokens if token}

    def check_request(self, headers: dict[bytes, bytes], required_level: int) -> None:
        """Raise HttpError with status 401 or 403 unless `headers` grant `required_level`."""
        is_proxied, level = not _PROXY_HEADERS.isdisjoint(headers), PUBLIC
        if self._tokens:
            scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
            for token_level, token in self._tokens.items():
                if scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), token):
                    level = token_level
        elif not is_proxied:
            level = ADMIN
        # DNS rebinding lets a web page reach 127.0.0.1, but not choose the Host header.
        is_foreign_host = not _is_loopback_header(headers.get(b"host", b"localhost"))
        if self._is_loopback and is_foreign_host and not (is_proxied and level):
            raise HttpError(403, "Host: must be localhost or a loopback address.", "Host")
        if level >= required_level:
            return
        if level:
            status, message = 403, "this route requires the admin token."
        elif self._tokens:
            status, message = 401, "this route requires a valid bearer token."
        else:
            status = 401
            message = f"a proxied request requires a token. Set {TOKEN_VARIABLES} on the server."
        raise HttpError(status, f"Authorization: {message}", "Authorization")
