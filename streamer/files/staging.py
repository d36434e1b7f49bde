"""Staging a file, stream or gzip archive as an uncompressed file in a temporary directory."""

import gzip
import io
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from streamer.errors import BadInput, BadUsage
from streamer.formatting import escape_control_characters, format_value
from streamer.types import FilePath
from streamer.validation.records import MAX_MESSAGE_BYTES

MAX_LINE_BYTES = MAX_MESSAGE_BYTES
HEAD_BYTES = 8 * 2**20  # the prefix from which the encoding is detected
_GZIP_SIGNATURE = b"\x1f\x8b"
_PARQUET_SIGNATURE = b"PAR1"
_UNSUPPORTED_SIGNATURES = (
    b"PK\3\4",  # zip, including .xlsx
    b"\xd0\xcf\x11\xe0",  # .xls
    b"\xfd7zXZ",  # xz
    b"\x28\xb5\x2f\xfd",  # Zstandard
    b"BZh91AY",  # bzip2
    b"SQLite f",
)
_JSON_ARRAY_START = re.compile(r"\[\s*([\[\]{]|$)")
# Also matches after comment lines, which the JSON reader then reports as bad rows.
_JSON_RECORD_START = re.compile(r'((//|#).*+\s++)*+\[?\s*\{\s*["}]')
_ENCODING_HINT = 'Pass the encoding, such as --encoding latin-1 (encoding="latin-1").'

InputFormat = Literal["parquet", "json", "text"]


class StagedFile(NamedTuple):
    """An input as UTF-8 text or Parquet. DuckDB is given this path, never the user's."""

    path: Path
    format: InputFormat
    source_encoding: str

    def iter_lines(self) -> Iterator[str]:
        """Yields each line with its original ending: LF, CRLF or CR.

        Raises:
            BadInput: A line is longer than `MAX_LINE_BYTES`, or is not UTF-8.
        """
        max_length = MAX_LINE_BYTES + len("\r\n")
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            lines = iter(partial(file.readline, max_length + 1), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) > max_length:
                    raise build_size_error(f"line {line_number}")
                if not line.isascii():
                    try:
                        line.encode()
                    except UnicodeEncodeError:
                        message = f"line {line_number} is not UTF-8. {_ENCODING_HINT}"
                        raise BadInput(message) from None
                yield line


def is_path(source: Any) -> bool:
    """Whether `source` names a file or standard input, rather than holding the data."""
    return isinstance(source, str | os.PathLike)


def build_size_error(location: str) -> BadInput:
    """Returns the error for a line or record, such as "line 7", over `MAX_LINE_BYTES`."""
    return BadInput(f"{location} is over the limit of 1 MB")


@contextmanager
def stage_input(source: FilePath, encoding: str | None) -> Iterator[StagedFile]:
    """Stages an input, and prefixes its name to every `BadInput` raised in the block.

    Args:
        source: A path, or "-" for standard input.
        encoding: The text encoding, or None to detect it.

    Yields:
        The staged file, which is deleted on exit.

    Raises:
        BadInput: The source is unreadable, corrupt or in an unsupported format.
        BadUsage: `encoding` is unknown.
    """
    label = "standard input" if source == "-" else escape_control_characters(os.fspath(source))
    with TemporaryDirectory(prefix="streamer-") as directory:
        try:
            yield _stage_file(source, encoding, Path(directory, "input"))
        except BadInput as error:
            has_location = str(error).startswith(("line ", "row ", "record "))
            separator = ", " if has_location else ": "
            error_type = BadUsage if isinstance(error, BadUsage) else BadInput
            raise error_type(f"{label}{separator}{error}") from None


def _stage_file(source: FilePath, encoding: str | None, staged_path: Path) -> StagedFile:
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer
            if source != "-":
                stream = stack.enter_context(open(source, "rb"))
            can_link = source != "-" and os.path.isfile(source) and os.name == "posix"
            head = stream.read(HEAD_BYTES)
            if head.startswith(_GZIP_SIGNATURE):
                stream = gzip.GzipFile(fileobj=_prepend_head(head, stream))
                can_link = False
                head = stream.read(HEAD_BYTES)
            head += stream.readline(MAX_LINE_BYTES)

            input_format: InputFormat
            if head.startswith(_PARQUET_SIGNATURE) and b"\0" in head:
                input_format = "parquet"
                encoding = "utf-8"  # so that the bytes are not transcoded
            else:
                _check_signature(head)
                if encoding is None:
                    encoding = _detect_encoding(head)
                input_format = _detect_text_format(head, encoding)

            if can_link and encoding == "utf-8":
                staged_path.symlink_to(os.path.realpath(source))
            else:
                _copy_as_utf8(_prepend_head(head, stream), encoding, staged_path)
            return StagedFile(path=staged_path, format=input_format, source_encoding=encoding)
    except UnicodeError:
        raise BadInput(f"the text is not valid {encoding}. {_ENCODING_HINT}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput("the gzip data is corrupt or truncated") from None
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None


def _copy_as_utf8(stream: io.BufferedReader, encoding: str, output_path: Path) -> None:
    if encoding == "utf-8":
        with output_path.open("wb") as binary_output:
            shutil.copyfileobj(stream, binary_output)
    else:
        text_stream = io.TextIOWrapper(stream, encoding, newline="")
        with output_path.open("w", encoding="utf-8", newline="") as text_output:
            shutil.copyfileobj(text_stream, text_output)


def _check_signature(head: bytes) -> None:
    if head.startswith(_UNSUPPORTED_SIGNATURES):
        raise BadInput(
            "the file is an archive, workbook or database. Extract it, or save it as CSV."
        )


def _detect_encoding(head: bytes) -> str:
    if not head:
        return "utf-8"
    from bs4.dammit import UnicodeDammit  # imported here for start-up time

    if len(head) % 2:  # the head may end inside a UTF-16 newline
        head += b"\0"
    decoded = UnicodeDammit(head, user_encodings=["utf-8", "cp1252", "latin-1"])
    return decoded.original_encoding or "utf-8"


def _detect_text_format(head: bytes, encoding: str) -> InputFormat:
    try:
        # A character takes up to 4 bytes.
        text = head[: 4 * MAX_LINE_BYTES + 16].decode(encoding, "replace").lstrip("\ufeff")
    except LookupError:
        raise BadUsage(
            f"--encoding {format_value(encoding)} (encoding=) is unknown. "
            "Use a codec name such as utf-8 or latin-1."
        ) from None
    prefix = text[:4096].lstrip()
    if "\0" in prefix[:8]:
        raise BadInput(
            "the file is not text, or is UTF-16 without a byte-order mark. "
            'For UTF-16, pass --encoding utf-16-le (encoding="utf-16-le").'
        )
    if _JSON_ARRAY_START.match(prefix):
        return "json"
    window = text[: MAX_LINE_BYTES + 1]
    if len(window) > MAX_LINE_BYTES and "\n" not in window and "\r" not in window:
        raise build_size_error("line 1")
    return "json" if _JSON_RECORD_START.match(prefix) else "text"


class _PrefixedStream(io.RawIOBase):
    """The bytes already read from a stream, then the remainder. A pipe cannot be rewound."""

    def __init__(self, head: bytes, remainder: io.BufferedIOBase) -> None:
        self._head = io.BytesIO(head)
        self._remainder = remainder

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._remainder.readinto(buffer)


def _prepend_head(head: bytes, remainder: io.BufferedIOBase) -> io.BufferedReader:
    return io.BufferedReader(_PrefixedStream(head, remainder))
