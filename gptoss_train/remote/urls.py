"""Telling a URL from a local path, and refusing a URL where it cannot be used."""

import re
from pathlib import Path

from gptoss_train.errors import UserError
from gptoss_train.secrets import redact, redact_urls

# A scheme, which may follow others in fsspec's chained form, as in "simplecache::s3://".
_URL_START = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")


def is_url(text: str) -> bool:
    """Return whether `text` begins with a scheme such as "s3://"."""
    return bool(_URL_START.match(text))


def normalize_location(location: str) -> str:
    """Return a path or a URL without what makes no difference to it, such as a closing slash."""
    if is_url(location):
        return location.rstrip("/")
    return str(Path(location))


def check_no_credentials(key: str, *values: str | None) -> None:
    """Refuse a URL with a login or a query, since settings go into config.yaml, every checkpoint and W&B."""
    for value in values:
        if not value or not is_url(value):
            continue
        redacted = redact_urls(value)
        if redacted != value:
            raise UserError(
                f"{key}={redacted} has a login or a query, and settings are stored with the run. Give the bare URL, "
                "and put credentials where the store's own tools look, such as AWS_PROFILE or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY. AWS_ENDPOINT_URL names another S3 server."
            )


def check_local_path(key: str, value: str | None, advice: str = "") -> None:
    """Refuse a URL as the value of a setting that must be a local path. `advice` is added to the message."""
    if value and is_url(value):
        message = f"{key}={redact(value)} is a URL, and {key} must be a local path. {advice}"
        raise UserError(message.rstrip())
