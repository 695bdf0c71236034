-- Statements that delete images and erase their data from the database file.

-- name: delete_image_failure
-- A stored file that later became unreadable also has its path in cbir_failures.
DELETE FROM cbir_failures WHERE path IN (
    SELECT path FROM cbir_images WHERE id = ?1
    UNION ALL SELECT path FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id = ?1
);

-- name: delete_image_symlink
DELETE FROM cbir_symlinks WHERE path IN (
    SELECT path FROM cbir_images WHERE id = ?1 AND file_status IS NOT 'trashed'
    UNION ALL SELECT path FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id = ?1
);

-- name: delete_image
DELETE FROM cbir_images WHERE id = ?;

-- name: schedule_erasure
INSERT OR REPLACE INTO cbir_meta VALUES ('erasure_due', random());

-- name: complete_erasure
-- A concurrent deletion writes a new random token, which keeps its erasure scheduled.
DELETE FROM cbir_meta WHERE key = 'erasure_due' AND value = ?;

-- name: select_cells
SELECT DISTINCT vq_code FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) AND vq_code IS NOT NULL;

-- name: is_cell_used
SELECT EXISTS (SELECT 1 FROM cbir_images WHERE vq_code = ?);

-- name: schedule_training
UPDATE cbir_meta SET value = 0 WHERE key = 'codebook_images';

-- name: has_samples
SELECT 1 FROM sqlite_schema WHERE name = 'sqlite_stat4';

-- name: delete_samples
-- ANALYZE stores complete index entries, which contain paths and hashes.
DELETE FROM sqlite_stat4 WHERE tbl GLOB 'cbir_*' OR tbl IN (SELECT name FROM pragma_table_list WHERE type = 'shadow');

-- name: select_unindexed_tables
SELECT name FROM sqlite_schema AS user_table
WHERE type = 'table' AND rootpage > 0 AND name NOT GLOB 'cbir_*' AND name NOT GLOB 'sqlite_*'
    AND name NOT IN (SELECT tbl_name FROM sqlite_schema WHERE type = 'index')
    AND NOT EXISTS (SELECT 1 FROM pragma_table_info(user_table.name) WHERE pk);

-- name: select_temporary_indexes
SELECT name FROM sqlite_schema WHERE type = 'index' AND name GLOB 'cbir_pin_*';
