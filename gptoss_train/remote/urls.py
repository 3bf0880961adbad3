"""Telling a URL from a path, and refusing one where it cannot be used."""

import re
from pathlib import Path

from gptoss_train.errors import UserError
from gptoss_train.secrets import redact, redact_urls

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def normalize_location(place: str) -> str:
    """A path or a URL, without what makes no difference, such as a closing slash."""
    return place.rstrip("/") if is_url(place) else str(Path(place))


def check_no_credentials(key: str, *values: str | None) -> None:
    """Settings go into config.yaml, every checkpoint and W&B."""
    for value in values:
        if value and is_url(value) and (shown := redact_urls(value)) != value:
            raise UserError(
                f"{key}={shown} has a login or a query, and settings are stored with the run. Give the bare URL, and "
                "put credentials where the store's own tools look, such as AWS_PROFILE or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY. AWS_ENDPOINT_URL names another S3 server."
            )


def check_local_path(key: str, value: str | None, advice: str = "") -> None:
    if value and is_url(value):
        raise UserError(f"{key}={redact(value)} is a URL, and {key} must be a local path. {advice}".rstrip())
