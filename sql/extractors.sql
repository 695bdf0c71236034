-- Templates for the tables of the extractors in sqlcbir/extractors/registry.py.
-- Each table has an index that shows which images have a row without reading the table's pages, and a trigger that
-- does the cascade, because foreign keys are off in most clients.

-- name: create_table
CREATE TABLE {table} (
    image_id INTEGER {constraint} REFERENCES cbir_images (id) ON DELETE CASCADE,
    {columns}
);

-- name: create_index
CREATE INDEX {table}_present ON {table} (image_id);

-- name: create_trigger
CREATE TRIGGER cbir_images_cascade_{table} AFTER DELETE ON cbir_images BEGIN
    DELETE FROM {table} WHERE image_id = old.id;
END;

-- name: delete_orphans
DELETE FROM {table} WHERE image_id NOT IN (SELECT id FROM cbir_images);

-- name: delete_rows
DELETE FROM {table} WHERE image_id = ?;

-- name: insert_row
INSERT OR REPLACE INTO {table} VALUES (?{placeholders});

-- name: count_rows
SELECT count(*) FROM {table};

-- name: has_row
SELECT 1 FROM {table} WHERE image_id = ?;

-- name: mark_outdated
INSERT OR IGNORE INTO cbir_outdated SELECT image_id, ? FROM {table};

-- name: clear_outdated
DELETE FROM cbir_outdated WHERE image_id = ? AND extractor = ?;

-- name: select_pending_ids
-- Comparing the counts first is much faster when no row is missing.
SELECT CASE WHEN (SELECT count(*) FROM {table}) != (SELECT count(*) FROM cbir_images)
    OR EXISTS (SELECT 1 FROM cbir_outdated WHERE extractor = ?1)
THEN (
    SELECT group_concat(id) FROM cbir_images
    WHERE NOT EXISTS (SELECT 1 FROM {table} INDEXED BY {table}_present WHERE image_id = id)
        OR EXISTS (SELECT 1 FROM cbir_outdated WHERE image_id = id AND extractor = ?1)
) END;

-- name: select_conditional_pending_ids
SELECT group_concat(id) FROM cbir_images
WHERE {condition} AND (
    NOT EXISTS (SELECT 1 FROM {table} INDEXED BY {table}_present WHERE image_id = id)
    OR EXISTS (SELECT 1 FROM cbir_outdated WHERE image_id = id AND extractor = ?1)
);

-- name: select_backfill_rows
-- If ?2 is true, selects the images with a thumbnail. That is cast, because a text value would be opened as a path.
-- Otherwise selects those that may have an original: a file, or, if ?3 is true, a row of a linked table.
SELECT id, CAST(features AS BLOB), hash, max(width, height),
    (SELECT CAST(jpeg AS BLOB) FROM cbir_thumbnails WHERE ?2 AND image_id = id),
    CAST(path AS TEXT), size, mtime_ns, inode, ctime_ns
FROM cbir_images
WHERE id IN (
        SELECT value FROM json_each(?1) WHERE NOT ?2
            OR EXISTS (SELECT 1 FROM cbir_thumbnails INDEXED BY cbir_thumbnails_present WHERE image_id = value)
    )
    AND (?2 OR ((?3 OR mtime_ns IS NOT NULL) AND file_status IS NULL))
ORDER BY id;

-- name: has_features
SELECT 1 FROM cbir_images WHERE id = ? AND CAST(features AS BLOB) = ?;
