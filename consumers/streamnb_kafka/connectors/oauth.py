"""OAuth 2.0's client credentials grant, for brokers and registries."""

import time
from urllib.parse import quote_plus

lazy import urllib3

from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb_kafka.config import KafkaSettings, RegistrySettings


class OAuthClient:
    """Uses the `username` and `password` of `section` as the client id and secret."""

    def __init__(self, settings: KafkaSettings | RegistrySettings, section: str) -> None:
        self._settings, self._setting_name = settings, f"[{section}] oauth_token_url"
        self._password_variable = f"STREAMNB_{section.upper()}_PASSWORD"
        if not (settings.username and settings.password):
            raise ConfigError(
                f"{self._setting_name} requires the client id as username, and the client secret"
                f" as {self._password_variable}."
            )
        self._token, self._refresh_time = "", 0.0

    def get_token(self) -> str:
        """Return an access token, which is replaced after half of its lifetime."""
        if time.monotonic() >= self._refresh_time:
            self._refresh_token()
        return self._token

    def _refresh_token(self) -> None:
        settings, form = self._settings, {"grant_type": "client_credentials"}
        if settings.oauth_scope:
            form["scope"] = settings.oauth_scope
        # RFC 6749, 2.3.1: each part is form-encoded before the Basic encoding.
        parts = (quote_plus(part or "") for part in (settings.username, settings.password))
        headers = urllib3.make_headers(basic_auth=":".join(parts))
        try:
            response = urllib3.PoolManager(timeout=5.0).request_encode_body(
                "POST", settings.oauth_token_url or "", form, headers, encode_multipart=False
            )
            if is_rejected := response.status in (400, 401, 403):
                token, lifetime = "", 0.0
            else:
                grant = response.json()
                token, lifetime = str(grant["access_token"]), float(grant.get("expires_in") or 60)
        except (urllib3.exceptions.HTTPError, KeyError, TypeError, ValueError) as error:
            message = f"{self._setting_name} returned no token: {type(error).__name__}."
            raise ServiceUnavailableError(message) from error
        if is_rejected:
            raise ConfigError(
                f"{self._setting_name} rejected the credentials: authentication failed. Check"
                f" username, oauth_scope and {self._password_variable}."
            )
        self._token, self._refresh_time = token, time.monotonic() + lifetime / 2
