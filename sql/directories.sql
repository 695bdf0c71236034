-- Statements on the root directories of all ingests, the symbolic links found below them, and removed paths.

-- name: select_directories
SELECT path, signature FROM cbir_directories WHERE is_ingested AND typeof(path) = 'text' ORDER BY path;

-- name: select_exclusions
SELECT path, exclusions FROM cbir_directories WHERE exclusions != '[]' AND typeof(path) = 'text' ORDER BY path;

-- name: write_exclusions
INSERT INTO cbir_directories (path, exclusions, is_ingested) VALUES (?1, ?2, 0) ON CONFLICT DO UPDATE SET exclusions = ?2;

-- name: delete_unused_directories
DELETE FROM cbir_directories WHERE NOT is_ingested AND exclusions = '[]';

-- name: select_empty_directories
-- Skips "." and "..": the stored paths below them lack that prefix, and they disclose no name.
SELECT path FROM cbir_directories AS directory
WHERE exclusions = '[]' AND trim(path, './') != ''
    AND NOT EXISTS (SELECT 1 FROM cbir_images WHERE path > directory.path || '/' AND path < directory.path || '0');

-- name: write_directory
INSERT INTO cbir_directories (path, signature) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET is_ingested = 1, signature = ?2;

-- name: delete_directory
DELETE FROM cbir_directories WHERE path = ?;

-- name: select_file_paths
SELECT id, path FROM cbir_images WHERE mtime_ns IS NOT NULL AND typeof(path) = 'text'
UNION ALL SELECT image_id, path FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE typeof(path) = 'text';

-- name: select_symlinks
SELECT path FROM cbir_symlinks WHERE typeof(path) = 'text' ORDER BY path;

-- name: select_symlinks_between
SELECT path FROM cbir_symlinks WHERE path > ? AND path < ? ORDER BY path LIMIT 1000;

-- name: select_new_symlinks
SELECT value FROM json_each(?) WHERE value NOT IN (SELECT path FROM cbir_symlinks);

-- name: insert_symlink
INSERT OR IGNORE INTO cbir_symlinks (path) VALUES (?);

-- name: delete_symlink
DELETE FROM cbir_symlinks WHERE path = ?;

-- name: lacks_thumbnails
SELECT (EXISTS (SELECT 1 FROM cbir_images WHERE mtime_ns IS NOT NULL) OR EXISTS (SELECT 1 FROM cbir_videos))
    AND NOT EXISTS (SELECT 1 FROM cbir_thumbnails);

-- name: select_removed_files
SELECT path, size, mtime_ns, inode FROM cbir_images
WHERE id IN (SELECT value FROM json_each(?1)) AND mtime_ns IS NOT NULL AND typeof(path) = 'text'
UNION ALL
SELECT path, size, mtime_ns, inode FROM cbir_videos
WHERE id IN (SELECT video_id FROM cbir_frames WHERE image_id IN (SELECT value FROM json_each(?1))) AND typeof(path) = 'text';

-- name: select_removals
SELECT digest FROM cbir_removals;

-- name: insert_removal
INSERT OR IGNORE INTO cbir_removals (digest) VALUES (?);

-- name: delete_removal
DELETE FROM cbir_removals WHERE digest = ?;
