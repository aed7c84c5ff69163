"""Keeps keys that were typed into a config out of run directories and trackers."""

import re
from typing import Any

# What a model or a reward reads must stay as it is, since other commands take it from the stored config.
_PROSE = ("system_prompt", "prompt_template", "chat_template", "chat_template_args", "pattern")
_NAME = r"(?:api[-_]?key|(?:access|auth|hf|hub|session)[-_]token|secret(?:[-_]access)?(?:[-_]key)?|password|--token)"
_SECRET = re.compile(
    rf"""(https?://)[^/\s]+(?=@)                    # a token may stand where the user's name does
    | (://[^/\s:]*:)[^/\s]+(?=@)                    # elsewhere a name alone is harmless, as in abfs://container@account
    | ([?&](?:[\w-]*(?:sig|signature|token|key|keyid|credential))=)[^&\s'"]+
    | ({_NAME}=|(?=--)[\w-]*{_NAME}\ |\bBearer\ )[^,&\s'"]+""",
    re.IGNORECASE | re.VERBOSE,
)
_FLAG = re.compile(rf"(?=-)[\w-]*{_NAME}", re.IGNORECASE)


def redacted_keys(settings: dict[str, dict[str, Any]]) -> set[str]:
    """The keys of a stored config from which `redacted` has taken a secret, as section.key."""

    def lost(value: Any) -> bool:
        if isinstance(value, dict):
            return any(lost(item) for key, item in value.items() if key not in _PROSE)
        if isinstance(value, list):
            return "***" in value or any(map(lost, value))
        return isinstance(value, str) and any(match[0].endswith("***") for match in _SECRET.finditer(value))

    return {f"{name}.{key}" for name, section in settings.items() for key in section if lost({key: section[key]})}


def redacted(value: Any) -> Any:
    """`value` with *** for the passwords and signatures in its URLs, and for the keys in a command's arguments."""
    if isinstance(value, dict):
        return {key: item if key in _PROSE else redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        pairs = zip(["", *value], value, strict=False)
        return ["***" if _FLAG.fullmatch(str(before)) else redacted(item) for before, item in pairs]
    return _SECRET.sub(r"\1\2\3\4***", value) if isinstance(value, str) else value
