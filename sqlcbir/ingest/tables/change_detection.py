"""Detects changed rows in a linked table, and reads their images."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlcbir.filesystem.content import FileFailure, make_read_failure, read_content
from sqlcbir.filesystem.file_state import format_stat_signature
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.sidecars import SidecarFiles, SidecarFinder
from sqlcbir.store.linked_tables.records import resolve_record_path
from sqlcbir.store.linked_tables.source import RecordKey, TableSource, is_url

NO_IMAGE_FAILURE = FileFailure("refused", "It is empty, or a URL.")
OUTSIDE_ROOTS_FAILURE = FileFailure(
    "unreadable",
    "It is outside the database's directory. To read it, name its directory: ingest DB DIRECTORY --table NAME.",
)
_NOT_A_FILE_FAILURE = FileFailure("unreadable", "It is not a regular file, or it is the database.")


class TableImageRef(NamedTuple):
    """The image value in one row of a linked table, with the stored image that the row is linked to, if any."""

    key: RecordKey
    size: int | None
    file_path: str | None  # The column's text, if it contains a path.
    stat_signature: str | None
    image_id: int | None
    stored_hash: bytes | None
    # Why it is unreadable. A linked image is retained, because a volume may be offline.
    failure: FileFailure | None = None
    has_current_link: bool = False  # True if its link needs no write, provided that the blob has `stored_hash`.


class TableImageReader:
    """Reads the images in the column `source`.

    The database may be untrusted, so a path is opened only below the database's directory or `allowed_directories`.
    """

    def __init__(self, context: IngestContext, source: TableSource, allowed_directories: Sequence[str]) -> None:
        self._context, self._source = context, source
        self._file_resolver = SourceFileResolver(context.database.file, [context.base_directory, *allowed_directories])
        self._sidecar_finder = SidecarFinder(self._file_resolver)
        self.changed_sidecar_ids: list[int] = []  # The stored images whose sidecars differed in `scan_rows`.

    def scan_rows(self) -> Iterator[TableImageRef]:
        """Yield the rows that may have changed, and count the unchanged rows and URLs. No image is read."""
        context = self._context
        for row_index, row in enumerate(
            context.database.iter_rows(self._source.format_query("select_records_with_links"))
        ):
            if not row_index % 1000:
                context.progress("Looking", row_index, None)
            (
                value_type,
                value,
                image_id,
                is_link_clean,
                stored_file_path,
                stored_signature,
                stored_size,
                stored_hash,
                stored_sidecar_hash,
                *key,
            ) = row
            image_ref = self._inspect_value(
                TableImageRef(tuple(key), None, None, None, image_id, stored_hash), value_type, value
            )
            if image_ref.failure:
                # The linked image is retained only if it was ingested from this same path.
                is_same_path = image_ref.file_path is not None and image_ref.file_path == stored_file_path
                image_ref = image_ref._replace(
                    stat_signature=stored_signature, stored_hash=stored_hash if is_same_path else None
                )
            elif image_id and image_ref.file_path:
                path = resolve_record_path(context.database, image_ref.file_path)
                if self._sidecar_finder.compute_hash(path) != stored_sidecar_hash:
                    self.changed_sidecar_ids.append(image_id)
            is_unchanged = (image_ref.size, image_ref.file_path, image_ref.stat_signature) == (
                stored_size,
                stored_file_path,
                stored_signature,
            ) and not image_ref.failure
            # A file's stat signature shows any change. A blob must be hashed, because `blobopen` fires no trigger.
            if is_unchanged and is_link_clean and image_ref.file_path:
                context.report.unchanged += 1
            elif is_unchanged and is_link_clean:
                yield image_ref._replace(has_current_link=True)
            elif image_id or image_ref.failure is not NO_IMAGE_FAILURE:
                yield image_ref

    def _inspect_value(self, image_ref: TableImageRef, value_type: str, value: Any) -> TableImageRef:
        """Return `image_ref` with its size or failure set. `value` is a blob's length, or else the column's value."""
        if value_type not in ("blob", "text"):
            return image_ref._replace(failure=FileFailure("refused", "It is a number, and not an image or a path."))
        if value_type == "text" and is_url(value):
            self._context.report.urls += 1
            return image_ref._replace(failure=NO_IMAGE_FAILURE)
        if not (value.strip() if value_type == "text" else value):
            return image_ref._replace(failure=NO_IMAGE_FAILURE)
        if None in image_ref.key:
            return image_ref._replace(failure=FileFailure("refused", "Its key is NULL."))
        return (
            self._inspect_file(image_ref._replace(file_path=value))
            if value_type == "text"
            else image_ref._replace(size=value)
        )

    def read_image(self, image_ref: TableImageRef) -> bytes | FileFailure:
        """Return the encoded image of `image_ref`, or the reason that it cannot be read."""
        if image_ref.failure:
            return image_ref.failure
        return self.read_column_value(
            self._context.database.fetch_value(self._source.format_query("select_value_by_key"), image_ref.key)
        )

    def locate_file(self, value: object) -> tuple[str | None, SidecarFiles]:
        """Return the absolute path and the sidecars of the file for a readable column `value`, if that is a path."""
        if not isinstance(value, str):
            return None, SidecarFiles()
        path = resolve_record_path(self._context.database, value)
        return path, self._sidecar_finder.find_sidecars(path)

    def read_column_value(self, value: object) -> bytes | FileFailure:
        """Return the encoded image for a column `value`: the blob itself, or the content of the file at that path."""
        if isinstance(value, str):
            failure = self._inspect_file(TableImageRef((), None, value, None, None, None)).failure
            return failure or read_content(resolve_record_path(self._context.database, value))
        return value if isinstance(value, bytes) else FileFailure("unreadable", "It was deleted during the ingest.")

    def _inspect_file(self, image_ref: TableImageRef) -> TableImageRef:
        """Return `image_ref` with the size and stat signature of its file, or with a failure if it must not be read."""
        assert image_ref.file_path is not None
        try:
            file = self._file_resolver.check_path(resolve_record_path(self._context.database, image_ref.file_path))
        except OSError as error:
            return image_ref._replace(failure=make_read_failure(error))
        except ValueError:
            return image_ref._replace(
                failure=FileFailure("refused", "It is text with a NUL, not a path. Store images as blobs.")
            )
        if isinstance(file, str):
            return image_ref._replace(failure=OUTSIDE_ROOTS_FAILURE if file == "not_allowed" else _NOT_A_FILE_FAILURE)
        return image_ref._replace(size=file.stat_result.st_size, stat_signature=format_stat_signature(file.stat_result))
