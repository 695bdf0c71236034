-- name: select_features
SELECT id, features FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id;

-- name: select_paths
SELECT id, path FROM cbir_images WHERE id IN (SELECT value FROM json_each(?));

-- name: select_path_fields
SELECT id, path, file_status FROM cbir_images WHERE id IN (SELECT value FROM json_each(?));

-- name: select_statuses
SELECT id, file_status FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) AND file_status IS NOT NULL;

-- name: select_file_paths
SELECT id, path FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) AND mtime_ns IS NOT NULL;

-- name: select_file_contents
SELECT id, size, mtime_ns, hash FROM cbir_images WHERE id IN (SELECT value FROM json_each(?));

-- name: select_video_contents
SELECT image_id, size, mtime_ns, hash FROM cbir_frames JOIN cbir_videos ON id = video_id
WHERE image_id IN (SELECT value FROM json_each(?));

-- name: select_failure_contents
-- The content of an "unreadable" file was never seen, so it may be intact.
SELECT CAST(path AS TEXT), size, mtime_ns, NULL FROM cbir_failures
WHERE path IN (SELECT value FROM json_each(?)) AND kind != 'unreadable';

-- name: select_thumbnail
-- The cast is required because the decoder would interpret a text value as a path.
SELECT CAST(thumbnail.jpeg AS BLOB), width, height
FROM cbir_images JOIN cbir_thumbnails AS thumbnail ON thumbnail.image_id = id WHERE id = ?;

-- name: select_ids_by_vq_code
SELECT group_concat(id) FROM cbir_images WHERE vq_code IS ?;

-- name: select_ids_where
-- The line breaks keep a trailing comment in the user's filter from swallowing the closing parenthesis.
SELECT group_concat(cbir_images.id) FROM {table_sql} AS cbir_images WHERE {id_restriction} AND (
{where}
);

-- name: select_labels
SELECT cbir_images.id, (
{label}
) FROM cbir_images ORDER BY 1;

-- name: is_ordinary_table
SELECT 1 FROM sqlite_schema WHERE name = ? AND type = 'table' AND rootpage > 0;

-- name: is_table_filled
SELECT EXISTS (SELECT 1 FROM {table}) OR NOT EXISTS (SELECT 1 FROM cbir_images);

-- name: with_extension_columns
WITH cbir_images AS NOT MATERIALIZED (
    SELECT {columns}, image.id AS rowid FROM main.cbir_images AS image {joins}
);

-- name: join_extension_table
LEFT JOIN {table} ON {table}.image_id = image.id;

-- name: video_size_column
coalesce(video.size, image.size) AS size;

-- name: join_videos
LEFT JOIN cbir_frames AS frame ON frame.image_id = image.id LEFT JOIN cbir_videos AS video ON video.id = frame.video_id;

-- name: select_volatile_relations
-- The relations whose rows may change without a write to the main database.
SELECT lower(name) FROM pragma_table_list WHERE schema != 'main' OR type != 'table'
UNION ALL
SELECT lower(name) FROM pragma_module_list WHERE name != 'json_each';

-- name: select_change_counters
-- The last column reflects PRAGMA case_sensitive_like.
SELECT data_version, schema_version, total_changes(), 'a' LIKE 'A' FROM pragma_data_version, pragma_schema_version;

-- name: select_positions
SELECT image_id, latitude, longitude FROM cbir_metadata
WHERE latitude BETWEEN ? AND ? AND longitude BETWEEN -360 AND 360;

-- name: select_groups
-- The size and members of each group of several images. In the WHERE clause, an aggregate function is an error.
SELECT count(*), group_concat(id) FROM (
    SELECT cbir_images.id AS id, (
{expression}
    ) AS cbir_group FROM {table_sql} AS cbir_images WHERE {id_restriction} AND (
{expression}
    ) IS NOT NULL
) GROUP BY cbir_group HAVING count(*) > 1;

-- name: video_groups_subquery
-- The frames of a Live Photo's video are in the group of its still.
(
    SELECT image.id, coalesce(video.still_image_id, 'video ' || video.id) AS video_group FROM cbir_frames AS frame
    JOIN cbir_videos AS video ON video.id = frame.video_id JOIN cbir_images AS image ON image.id = frame.image_id
    UNION ALL
    SELECT id, id FROM cbir_images WHERE id IN (SELECT still_image_id FROM cbir_videos)
);

-- name: has_frames
SELECT 1 FROM cbir_frames LIMIT 1;

-- name: select_frame_fields
SELECT image_id, path, seconds FROM cbir_frames JOIN cbir_videos ON id = video_id
WHERE image_id IN (SELECT value FROM json_each(?));

-- name: select_sorted_ids
SELECT cbir_images.id FROM cbir_images WHERE {id_restriction} ORDER BY (
{expression}
) {direction} NULLS LAST, cbir_images.id;

-- name: select_listed_images
SELECT id, path, width, height, size, taken_at, file_status, NULL FROM cbir_images
WHERE id IN (SELECT value FROM json_each(?));

-- name: select_listed_videos
SELECT image_id, path, width, height, size, taken_at, file_status, duration
FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id IN (SELECT value FROM json_each(?));

-- name: select_metadata
SELECT image_id, {columns} FROM cbir_metadata WHERE image_id IN (SELECT value FROM json_each(?));

-- name: select_keywords
SELECT image_id, kind, keyword FROM cbir_keywords WHERE image_id IN (SELECT value FROM json_each(?));
