"""Telling a URL from a path, and keeping credentials out of whatever is shown or stored."""

import os
import re
from pathlib import Path

from gptoss_train.errors import UserError

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")
# A password may hold any character. A name by itself is a secret only over HTTP: Azure and SSH put an account there.
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^\s/@]+@")
_QUERY = re.compile(r"(://[^\s?]*\?)[\w.-]+=[^\s'\",\]]*")
_SECRET_NAME = re.compile("SECRET|TOKEN$|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|API_KEY|S3_KEY|CONNECTION_STRING")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def normalised(place: str) -> str:
    """A path or a URL, without what makes no difference, such as a closing slash."""
    return place.rstrip("/") if is_url(place) else str(Path(place))


def redacted(text: str) -> str:
    """Without the logins and signatures of its URLs, and without the secrets of the environment."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _without_credentials(text)


def require_no_credentials(key: str, *values: str | None) -> None:
    """Settings go into config.yaml, every checkpoint and W&B."""
    for value in values:
        if value and is_url(value) and (shown := _without_credentials(value)) != value:
            raise UserError(
                f"{key}={shown} has a login or a query, and settings are stored with the run. Give the bare URL, and "
                "put credentials where the store's own tools look, such as AWS_PROFILE or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY. AWS_ENDPOINT_URL names another S3 server."
            )


def require_local(key: str, value: str | None, advice: str = "") -> None:
    if value and is_url(value):
        raise UserError(f"{key}={redacted(value)} is a URL, and {key} must be a local path. {advice}".rstrip())


def _without_credentials(text: str) -> str:
    return _QUERY.sub(r"\1***", _LOGIN.sub("***@", text))
