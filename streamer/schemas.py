"""The generator of the files in schemas/: `python -m streamer.schemas [OUTPUT_DIRECTORY]`."""

from pathlib import Path

import click
import msgspec

from streamer.validation.json_schema import build_message_schema, build_stored_list_schema
from streamer.web.openapi import build_openapi_document


@click.command()
@click.argument(
    "output_directory", default="schemas", type=click.Path(file_okay=False, path_type=Path)
)
def main(output_directory: Path) -> None:
    """Write the JSON Schemas and the OpenAPI document to OUTPUT_DIRECTORY (default: schemas)."""
    documents = {
        "events.schema.json": build_message_schema(),
        "list.schema.json": build_stored_list_schema(),
        "openapi.json": build_openapi_document(),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for file_name, document in documents.items():
        formatted_json = msgspec.json.format(msgspec.json.encode(document))
        (output_directory / file_name).write_bytes(formatted_json + b"\n")


if __name__ == "__main__":
    main()
