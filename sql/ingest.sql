-- Statements that write images and compare the stored rows with the files on disk.
-- `adapt_query` in sqlcbir/store/videos.py runs those that concern one file on cbir_videos if it is a video.
-- Those that concern a directory read both tables, in which no two files have the same id.

-- name: select_image_by_path
SELECT id, hash FROM cbir_images WHERE path = ?;

-- name: select_untrashed_image_by_path
-- A trashed row does not occupy its path: it is displaced when another image needs that path.
SELECT id, hash FROM cbir_images WHERE path = ? AND file_status IS NOT 'trashed';

-- name: insert_image
-- NULL lets SQLite choose the id, which is right unless the newest row was deleted and AUTOINCREMENT was lost.
INSERT INTO cbir_images (
    id, path, size, mtime_ns, inode, ctime_ns, is_link, sidecar_mtime_ns, width, height, hash, taken_at, features
) VALUES (
    (SELECT value + 1 FROM cbir_meta
     WHERE key = 'last_deleted_id' AND value > (SELECT coalesce(max(id), 0) FROM cbir_images)),
    :path, :size, :mtime_ns, :inode, :ctime_ns, :is_link, :sidecar_mtime_ns, :width, :height, :hash, :taken_at, :features
) RETURNING id;

-- name: replace_image
UPDATE cbir_images
SET size = :size, mtime_ns = :mtime_ns, inode = :inode, ctime_ns = :ctime_ns, is_link = :is_link,
    sidecar_mtime_ns = :sidecar_mtime_ns, width = :width, height = :height, hash = :hash, taken_at = :taken_at,
    features = :features, vq_code = NULL, file_status = NULL
WHERE id = :id;

-- name: update_file_columns
-- The hash is checked because another process may have modified the row concurrently.
UPDATE cbir_images
SET path = :path, size = :size, mtime_ns = :mtime_ns, inode = :inode, ctime_ns = :ctime_ns, is_link = :is_link,
    file_status = NULL
WHERE id = :id AND hash = :hash AND file_status IS NOT 'trashed';

-- name: set_inode
UPDATE cbir_images SET inode = :inode WHERE path = :path;

-- name: set_date
UPDATE cbir_images SET taken_at = :taken_at, sidecar_mtime_ns = :sidecar_mtime_ns WHERE id = :id;

-- name: set_sidecar_hash
UPDATE cbir_images SET sidecar_mtime_ns = ? WHERE path = ?;

-- name: select_sidecar_mtime
SELECT sidecar_mtime_ns FROM cbir_images WHERE id = ?;

-- name: select_is_link
SELECT is_link FROM cbir_images WHERE path = ? AND file_status IS NOT 'trashed';

-- name: select_record_by_path
SELECT inode, features, width, height, hash, taken_at,
    (SELECT CAST(jpeg AS BLOB) FROM cbir_thumbnails WHERE image_id = id),
    (SELECT points FROM cbir_keypoints WHERE image_id = id)
FROM cbir_images WHERE path = ? AND file_status IS NOT 'trashed';

-- name: delete_clusters
DELETE FROM cbir_clusters WHERE image_id = ?;

-- name: insert_cluster
INSERT INTO cbir_clusters (image_id, rank, l, u, v, share, hex) VALUES (?, ?, ?, ?, ?, ?, ?);

-- name: write_centroids
INSERT OR REPLACE INTO cbir_centroids (
    image_id, r12, r13, r14, r23, r24, r34, g12, g13, g14, g23, g24, g34, b12, b13, b14, b23, b24, b34
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: has_rows
SELECT EXISTS (SELECT 1 FROM cbir_images);

-- name: select_stat_signatures
-- One row per path, in order, with NULLs for a path that is not stored.
SELECT image.size, image.mtime_ns, image.inode, image.ctime_ns, image.sidecar_mtime_ns,
    image.id IS NOT NULL AND image.file_status IS NULL
FROM json_each(?) AS requested LEFT JOIN cbir_images AS image
    ON image.path = requested.value AND image.file_status IS NOT 'trashed';

-- name: has_size
SELECT EXISTS (SELECT 1 FROM cbir_images WHERE size = ?);

-- name: select_files_by_hash
-- The columns after `file_status` are the fields of `FileStat`.
SELECT id, file_status, path, size, mtime_ns, inode, ctime_ns, is_link FROM cbir_images
WHERE size = ? AND hash = ? AND mtime_ns IS NOT NULL AND typeof(path) = 'text' AND file_status IS NOT 'trashed'
ORDER BY path;

-- name: set_temporary_path
-- No file's path starts with three slashes.
UPDATE cbir_images SET path = '///' || id WHERE id = :id AND hash = :hash AND file_status IS NOT 'trashed';

-- name: displace_row
-- A different image now has this path. The row keeps its id, under a path that no image file has.
UPDATE cbir_images
SET path = path || ' (replaced, id ' || id || ')', file_status = iif(file_status = 'trashed', 'trashed', 'missing')
WHERE path = ?;

-- name: select_mount_points
SELECT substr(key, length('drive:') + 1) FROM cbir_meta WHERE key GLOB 'drive:*';

-- name: count_rows_between
-- Trashed rows are subtracted, because filtering them out would read the table instead of the index.
SELECT (SELECT count(*) FROM cbir_images WHERE path > ?1 AND path < ?2)
    - (SELECT count(*) FROM cbir_images WHERE file_status = 'trashed' AND +path > ?1 AND +path < ?2)
    + (SELECT coalesce(sum(1 - (SELECT count(*) FROM cbir_frames WHERE video_id = id)), 0) FROM cbir_videos
       WHERE path > ?1 AND path < ?2 AND file_status IS NOT 'trashed');

-- name: select_files_between
SELECT id, path, is_link, file_status FROM cbir_images
WHERE path > ?1 AND path < ?2 AND mtime_ns IS NOT NULL AND file_status IS NOT 'trashed'
UNION ALL
SELECT id, path, is_link, file_status FROM cbir_videos WHERE path > ?1 AND path < ?2 AND file_status IS NOT 'trashed'
ORDER BY path LIMIT 1000;

-- name: select_file_by_path
SELECT id, path, is_link, file_status FROM cbir_images
WHERE path = ? AND mtime_ns IS NOT NULL AND file_status IS NOT 'trashed';

-- name: sample_files_between
-- Samples the offline rows if ?3 is true, and otherwise the rows without a status. The order is pseudorandom.
SELECT path, size, mtime_ns, hash FROM (
    SELECT id, path, size, mtime_ns, hash, file_status FROM cbir_images
    UNION ALL SELECT id, path, size, mtime_ns, hash, file_status FROM cbir_videos
)
WHERE path > ?1 AND path < ?2 AND mtime_ns IS NOT NULL AND file_status IS iif(?3, 'offline', NULL)
ORDER BY id % 65521 * 40503 % 65521 LIMIT 100;

-- name: sample_signatures_between
SELECT path, inode, ctime_ns FROM (
    SELECT id, path, mtime_ns, inode, ctime_ns, file_status FROM cbir_images
    UNION ALL SELECT id, path, mtime_ns, inode, ctime_ns, file_status FROM cbir_videos
)
WHERE path > ? AND path < ? AND mtime_ns IS NOT NULL AND file_status IS NULL
ORDER BY id % 65521 * 40503 % 65521 LIMIT 100;

-- name: select_directory_identity
SELECT identity FROM cbir_folders WHERE path_hash = ?;

-- name: write_directory_identity
INSERT OR REPLACE INTO cbir_folders VALUES (?, ?);

-- name: delete_directory_identity
DELETE FROM cbir_folders WHERE path_hash = ?;

-- name: select_status
SELECT file_status FROM cbir_images WHERE id = ?;

-- name: set_status
UPDATE cbir_images SET file_status = :status WHERE id = :id AND file_status IS NOT :status AND file_status IS NOT 'trashed';

-- name: select_by_status
-- A video is represented by the id of its first frame.
SELECT image.id, CAST(coalesce(video.path, image.path) AS TEXT) FROM cbir_images AS image
LEFT JOIN cbir_frames AS frame ON frame.image_id = image.id LEFT JOIN cbir_videos AS video ON video.id = frame.video_id
WHERE image.id > ? AND image.file_status = ?
    AND NOT EXISTS (SELECT 1 FROM cbir_frames WHERE video_id = frame.video_id AND seconds < frame.seconds)
ORDER BY image.id LIMIT 1000;

-- name: is_prunable
-- An unreadable file of the same size may be this image under a new name.
SELECT 1 FROM cbir_images AS image WHERE id = ? AND file_status = 'missing'
    AND coalesce(size, (SELECT size FROM cbir_videos JOIN cbir_frames ON video_id = id WHERE image_id = image.id))
        NOT IN (SELECT size FROM cbir_failures WHERE kind = 'unreadable' AND size IS NOT NULL);

-- name: select_first_trashed_path
SELECT min(path) FROM cbir_images WHERE file_status = 'trashed' AND id IN (SELECT value FROM json_each(?));

-- name: clear_keeper_paths
UPDATE cbir_trash SET keeper_path = '' WHERE keeper_id IN (SELECT value FROM json_each(?));

-- name: select_image_paths_after
SELECT path, id, mtime_ns IS NOT NULL FROM cbir_images WHERE path > ? AND path < x'' ORDER BY path LIMIT 1000;

-- name: select_failed_paths_after
SELECT path, NULL, 1 FROM cbir_failures WHERE path > ? AND path < x'' ORDER BY path LIMIT 1000;

-- name: select_failures_after
SELECT path, kind, decoders, size, mtime_ns, inode, ctime_ns FROM cbir_failures
WHERE path > ? AND typeof(path) = 'text' ORDER BY path LIMIT 1000;

-- name: select_failure
SELECT kind, error, image_type FROM cbir_failures WHERE path = ?;

-- name: write_failure
INSERT OR REPLACE INTO cbir_failures (path, size, mtime_ns, inode, ctime_ns, kind, error, image_type, decoders)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: delete_failure
DELETE FROM cbir_failures WHERE path = ?;

-- name: select_max_id
SELECT coalesce(max(id), 0) FROM cbir_images;

-- name: select_missing_pixel_data_after
SELECT id, width, height, substr(features, ?2, ?3), (SELECT jpeg FROM cbir_thumbnails WHERE image_id = id)
FROM cbir_images WHERE file_status = 'missing' AND id > ?1 AND mtime_ns IS NOT NULL ORDER BY id LIMIT 256;

-- name: select_pixel_data_after
SELECT id, width, height, substr(features, ?2, ?3), (SELECT jpeg FROM cbir_thumbnails WHERE image_id = id)
FROM cbir_images WHERE id > ?1 AND mtime_ns IS NOT NULL AND +file_status IS NULL ORDER BY id LIMIT 256;

-- name: delete_merged_row
DELETE FROM cbir_images WHERE id = :new AND EXISTS (SELECT 1 FROM cbir_images WHERE id = :old AND file_status = 'missing')
RETURNING path, size, mtime_ns, inode, ctime_ns, is_link, sidecar_mtime_ns, hash, taken_at;

-- name: update_merged_row
UPDATE cbir_images
SET (path, size, mtime_ns, inode, ctime_ns, is_link, sidecar_mtime_ns, hash, taken_at) = (?, ?, ?, ?, ?, ?, ?, ?, ?),
    file_status = NULL
WHERE id = ?;
