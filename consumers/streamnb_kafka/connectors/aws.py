"""The AWS region and credentials for MSK and Glue, from botocore."""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

lazy from botocore import auth, awsrequest, exceptions

from streamnb.errors import ConfigError, ServiceUnavailableError, import_extra

MSK_TOKEN_LIFETIME_SECONDS = 900
_REGION_LABEL = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.(?:vpce\.)?(?:amazonaws|api\.aws)")


class AwsSession:
    """The region is the one in `address`, or else that of the environment or the AWS profile."""

    def __init__(self, address: str, service: str) -> None:
        self.botocore, self._service = import_extra("botocore.session", "msk").Session(), service
        match = _REGION_LABEL.search(address)
        with self.translate_errors():
            region = match[1] if match else os.environ.get("AWS_REGION")
            self.region = region or self.botocore.get_config_variable("region")
        if not self.region:
            raise ConfigError(f"{service} requires a region. Set AWS_REGION.")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Report only an error's type or code, because its message may contain a credential."""
        try:
            yield
        except (
            exceptions.NoCredentialsError,
            exceptions.PartialCredentialsError,
            exceptions.ProfileNotFound,
            exceptions.ConfigParseError,
        ) as error:
            raise ConfigError(
                f"{self._service} requires AWS credentials ({type(error).__name__}). Attach a role,"
                " or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status in (401, 403) or code.startswith(
                ("AccessDenied", "Unrecognized", "InvalidS")
            ):
                raise ConfigError(
                    f"AWS rejected the credentials for {self._service} ({code}). Check them and"
                    " their IAM policy."
                ) from None
            raise ServiceUnavailableError(f"{self._service} is unavailable: {code}.") from None
        except exceptions.BotoCoreError as error:
            reason = type(error).__name__
            raise ServiceUnavailableError(f"{self._service} is unavailable: {reason}.") from None

    def create_msk_token(self) -> str:
        """Return the OAUTHBEARER token that MSK accepts for IAM: a presigned URL, in base64."""
        url = f"https://kafka.{self.region}.amazonaws.com/"  # it is signed, and never requested
        request = awsrequest.AWSRequest("GET", url, params={"Action": "kafka-cluster:Connect"})
        with self.translate_errors():
            if (credentials := self.botocore.get_credentials()) is None:
                raise exceptions.NoCredentialsError
            frozen, lifetime = credentials.get_frozen_credentials(), MSK_TOKEN_LIFETIME_SECONDS
            auth.SigV4QueryAuth(frozen, "kafka-cluster", self.region, lifetime).add_auth(request)
        signed_url = f"{request.prepare().url}&User-Agent=streamnb"
        return base64.urlsafe_b64encode(signed_url.encode()).decode().rstrip("=")
