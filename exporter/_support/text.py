"""Text files as editors save them: UTF-8, with or without a byte order mark, or UTF-16."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def as_utf8(data: bytes) -> bytes:
    """For a parser that takes bytes. Bytes that are not UTF-8 are passed on, for that parser to judge."""
    if json.detect_encoding(data) == "utf-8":  # It looks at four bytes, so a large file is not copied.
        return data
    return decode_text(data, "surrogateescape").encode("utf-8", "surrogateescape")
