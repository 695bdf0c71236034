-- The temporary database of one ingest. The columns include the fields of `StagedFile`.

-- name: create_schema
CREATE TABLE staged_files (
    path TEXT NOT NULL UNIQUE, file BLOB, hash BLOB, path_row_id INTEGER, path_row_hash BLOB, content_row_id INTEGER,
    is_done INTEGER, is_suspected_replacement INTEGER
);
CREATE INDEX staged_files_hash ON staged_files (hash, path);
CREATE INDEX staged_files_content_row_id ON staged_files (content_row_id);

-- name: insert_file
INSERT OR IGNORE INTO staged_files VALUES (?, ?, ?, ?, ?, ?, 0, 0);

-- name: select_by_path
SELECT file, hash, path_row_id, path_row_hash, content_row_id FROM staged_files WHERE path = ?;

-- name: select_hashed
SELECT file, hash, path_row_id, path_row_hash, content_row_id FROM staged_files WHERE hash IS NOT NULL ORDER BY hash, path;

-- name: select_assigned
SELECT file, hash, path_row_id, path_row_hash, content_row_id FROM staged_files WHERE +content_row_id IS NOT NULL ORDER BY rowid;

-- name: select_replacements
SELECT file, hash, path_row_id, path_row_hash, content_row_id FROM staged_files AS staged
WHERE path_row_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM staged_files WHERE content_row_id = staged.path_row_id)
ORDER BY rowid;

-- name: select_path_conflicts
SELECT file, hash, path_row_id, path_row_hash, content_row_id FROM staged_files AS staged
WHERE +content_row_id IS NULL AND NOT is_done
    AND EXISTS (SELECT 1 FROM staged_files WHERE content_row_id = staged.path_row_id) ORDER BY rowid;

-- name: assign_row
UPDATE staged_files SET content_row_id = ? WHERE path = ?;

-- name: unassign_row
UPDATE staged_files SET content_row_id = NULL WHERE content_row_id = ?;

-- name: is_row_assigned
SELECT 1 FROM staged_files WHERE content_row_id = ?;

-- name: mark_done
UPDATE staged_files SET is_done = 1, content_row_id = NULL WHERE path = ?;

-- name: mark_suspected_replacement
UPDATE staged_files SET is_suspected_replacement = 1 WHERE path = ?;

-- name: is_suspected_replacement
SELECT 1 FROM staged_files WHERE path = ? AND is_suspected_replacement;

-- name: is_handled
SELECT 1 FROM staged_files WHERE path = ? AND (content_row_id IS NOT NULL OR is_done);

-- name: has_hash
SELECT 1 FROM staged_files WHERE hash = ? AND path > ? AND path < ? LIMIT 1;
