-- name: select_file_path
SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main';

-- name: hold_snapshot
-- Reads the database and leaves rows unfetched, so that the statement stays open.
SELECT (SELECT 1 FROM sqlite_schema) FROM (VALUES (1), (2), (3));

-- name: select_cbir_table_names
-- Each table or view with the cbir_ prefix, and whether it is an ordinary table.
SELECT name, type = 'table' AND rootpage > 0 FROM sqlite_schema
WHERE name GLOB 'cbir_*' AND type IN ('table', 'view');

-- name: has_full_text_index
SELECT 1 FROM sqlite_schema WHERE name = 'cbir_metadata_fts' AND sql = ?;

-- name: select_cbir_schema_objects
-- The last column is false for a trigger or an index whose table was renamed, which counts as missing.
SELECT type, name, sql, name GLOB tbl_name || '*' FROM sqlite_schema WHERE name GLOB 'cbir_*';

-- name: has_unique_path_index
SELECT 1 FROM pragma_index_list('cbir_images') AS list, pragma_index_info(list.name) AS info
WHERE list."unique" AND info.name = 'path';

-- name: create_unique_path_index
CREATE UNIQUE INDEX cbir_images_by_path ON cbir_images (path);

-- name: read_meta
SELECT value FROM cbir_meta WHERE key = ?;

-- name: write_meta
INSERT OR REPLACE INTO cbir_meta VALUES (?, ?);

-- name: count_images
SELECT count(*) FROM cbir_images;

-- name: count_table_rows
SELECT (SELECT count(*) FROM cbir_images), (SELECT count(*) FROM cbir_failures), (SELECT count(*) FROM cbir_codebook);

-- name: count_by_status
SELECT file_status, count(*) FROM cbir_images WHERE file_status IS NOT NULL GROUP BY 1;

-- name: select_model_name
SELECT json_extract(value, '$.model') FROM cbir_meta WHERE key = ?;

-- name: has_function
SELECT 1 FROM pragma_function_list WHERE name = ?;
