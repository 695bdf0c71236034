-- Statements that remove private data from a copy of a database.

-- name: select_deleted_ids
-- The images that the owner has deleted, excluded or trashed.
SELECT id FROM cbir_images WHERE file_status IN ('missing', 'excluded', 'trashed');

-- name: select_paths
SELECT id, path FROM cbir_images ORDER BY id;

-- name: update_path
UPDATE cbir_images SET path = ? WHERE id = ?;

-- name: update_video_path
UPDATE cbir_videos SET path = ? WHERE id = ?;

-- name: clear_file_columns
UPDATE cbir_images SET inode = NULL, ctime_ns = NULL, is_link = NULL, file_status = NULL;

-- name: clear_video_columns
UPDATE cbir_videos SET inode = NULL, ctime_ns = NULL, is_link = NULL, file_status = NULL;

-- name: clear_failures
DELETE FROM cbir_failures;

-- name: clear_directory_identities
DELETE FROM cbir_folders;

-- name: clear_directories
DELETE FROM cbir_directories;

-- name: clear_removals
DELETE FROM cbir_removals;

-- name: clear_symlinks
DELETE FROM cbir_symlinks;

-- name: clear_choices
DELETE FROM cbir_choices;

-- name: clear_trash
DELETE FROM cbir_trash;

-- name: clear_comparisons
DELETE FROM cbir_comparisons;

-- name: clear_mount_points
DELETE FROM cbir_meta WHERE key GLOB 'drive:*';

-- name: clear_locations
UPDATE cbir_metadata SET (latitude, longitude, altitude, city, state, country) = (NULL, NULL, NULL, NULL, NULL, NULL)
WHERE coalesce(latitude, longitude, altitude, city, state, country) IS NOT NULL;

-- name: clear_private_keywords
DELETE FROM cbir_keywords WHERE kind IS NOT 'keyword' OR is_private IS NOT 0;

-- name: select_user_triggers
SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name GLOB 'cbir_*' AND name NOT GLOB 'cbir_*';

-- name: select_texts
SELECT image_id, CAST(title AS TEXT), CAST(caption AS TEXT), (
    SELECT json_group_array(CAST(keyword AS TEXT)) FROM cbir_keywords
    WHERE image_id = cbir_metadata.image_id AND is_private IS NOT 0 AND keyword NOT NULL
) FROM cbir_metadata WHERE coalesce(title, caption) NOT NULL;

-- name: update_texts
UPDATE cbir_metadata SET title = ?, caption = ? WHERE image_id = ?;

-- name: select_user_columns
-- Each stored column of the user's tables, with the columns that identify a row.
SELECT list.name, info.name, iif(
    list.wr, (SELECT json_group_array(name) FROM pragma_table_info(list.name) WHERE pk), json_array('_rowid_')
)
FROM pragma_table_list AS list, pragma_table_info(list.name) AS info
WHERE list.schema = 'main' AND list.type = 'table' AND list.name NOT GLOB 'cbir_*' AND list.name NOT GLOB 'sqlite_*';

-- name: select_table_triggers
SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE;

-- name: select_blobs
SELECT {column}, {keys} FROM {table} WHERE typeof({column}) = 'blob';

-- name: select_blob
SELECT {column} FROM {table} WHERE ({keys}) = ({placeholders});

-- name: update_blob
UPDATE OR ABORT {table} SET {column} = ? WHERE ({keys}) = ({placeholders});

-- name: update_linked_content
UPDATE cbir_images SET size = ?, hash = ?
WHERE size = ? AND hash = ? AND EXISTS (SELECT 1 FROM {link} WHERE last_image_id = id AND file IS NULL);
