"""Authenticated requests to a schema registry's REST API."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb_kafka.config import RegistrySettings
from streamnb_kafka.connectors.oauth import OAuthClient


class AccessDeniedError(ConfigError):
    """The registry returned HTTP 401 or 403."""


class RegistryConnection:
    def __init__(self, settings: RegistrySettings, ca_file: str | None) -> None:
        parts = urlsplit(settings.url)
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        username = settings.username or unquote(parts.username or "")
        password = settings.password or unquote(parts.password or "")
        basic_auth = f"{username}:{password}" if username else None
        self._headers = urllib3.make_headers(basic_auth=basic_auth) | settings.headers
        self._token = (settings.token or "").strip()
        self._oauth = OAuthClient(settings, "registry") if settings.oauth_token_url else None
        self._http = urllib3.PoolManager(ca_certs=ca_file, timeout=5.0, retries=1)

    def fetch(
        self,
        path: str,
        parse: Callable[[bytes], Any],
        is_not_found: Callable[[dict[str, Any]], bool] = lambda error: False,
        **query: str,
    ) -> Any:
        """Return the parsed body, or None for a 404 whose JSON body satisfies `is_not_found`.

        Any other 404 may come from a proxy or a wrong URL, so it counts as an outage.
        """
        headers = dict(self._headers)
        if token := self._oauth.get_token() if self._oauth else self._token:
            headers["authorization"] = f"Bearer {token}"
        try:
            response = self._http.request(
                "GET", f"{self.url}/{path}", fields=query, headers=headers
            )
            if response.status == 200:
                return parse(response.data)
            if response.status == 404 and is_not_found(response.json()):
                return None
        except (urllib3.exceptions.HTTPError, ValueError, AttributeError) as error:
            # The message of an invalid header would contain its value.
            cause = error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) else error
            raise self.create_outage_error(type(cause).__name__) from None
        if response.status in (401, 403):
            raise AccessDeniedError(
                f"The Schema Registry at {self.url} rejected the credentials (HTTP"
                f" {response.status}). Check [registry] username and STREAMNB_REGISTRY_PASSWORD, or"
                " the token."
            )
        raise self.create_outage_error(f"HTTP {response.status}")

    def create_outage_error(self, reason: str) -> ServiceUnavailableError:
        return ServiceUnavailableError(
            f"The Schema Registry at {self.url} is unavailable: {reason}. Check [registry] url."
        )
