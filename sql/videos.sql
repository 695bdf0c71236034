-- Statements on videos and their frames. Those that compare a stored file with the disk are in ingest.sql.

-- name: select_video_by_path
SELECT id, hash, taken_at FROM cbir_videos WHERE path = ? AND file_status IS NOT 'trashed';

-- name: select_frame_paths
SELECT frame.seconds, id, path FROM cbir_frames AS frame JOIN cbir_images ON id = frame.image_id WHERE frame.video_id = ?;

-- name: insert_video
INSERT INTO cbir_videos (id, path) VALUES (?, ?);

-- name: write_frame
INSERT OR IGNORE INTO cbir_frames (image_id, video_id, seconds) VALUES (?, ?, ?);

-- name: update_video
-- Setting the status fires the trigger that gives the frames their paths.
UPDATE cbir_videos
SET duration = :duration, width = :width, height = :height, size = :size, hash = :hash, taken_at = :taken_at,
    mtime_ns = :mtime_ns, inode = :inode, ctime_ns = :ctime_ns, is_link = :is_link, sidecar_mtime_ns = :sidecar_mtime_ns,
    frame_interval = :frame_interval, is_complete = 1, file_status = NULL
WHERE id = :id;

-- name: displace_frame
-- Frees a frame's path for another image, as the trigger cbir_videos_updated would.
UPDATE cbir_images SET path = path || '&id=' || id WHERE path = ? AND EXISTS (SELECT 1 FROM cbir_frames WHERE image_id = id);

-- name: select_frame_ids
SELECT image_id FROM cbir_frames;

-- name: select_sibling_frames
SELECT image_id, video_id FROM cbir_frames
WHERE video_id IN (SELECT video_id FROM cbir_frames WHERE image_id IN (SELECT value FROM json_each(?)));

-- name: select_frame_files
SELECT CAST(video.path AS TEXT), CAST(image.path AS TEXT), image.id
FROM cbir_frames AS frame
JOIN cbir_videos AS video ON video.id = frame.video_id JOIN cbir_images AS image ON image.id = frame.image_id;

-- name: select_video_paths
SELECT id, CAST(path AS TEXT) FROM cbir_videos ORDER BY id;

-- name: mark_incomplete
UPDATE cbir_videos SET is_complete = 0 WHERE id = ?;

-- name: select_outdated_video_ids
SELECT id FROM cbir_videos WHERE NOT is_complete OR frame_interval IS NOT ?;

-- name: select_video_ids_without_rows
SELECT DISTINCT video_id FROM cbir_frames AS frame
WHERE NOT EXISTS (SELECT 1 FROM {table} INDEXED BY {table}_present WHERE image_id = frame.image_id)
    OR EXISTS (SELECT 1 FROM cbir_outdated WHERE image_id = frame.image_id AND extractor = ?);

-- name: select_video_ids_without_channel
SELECT DISTINCT frame.video_id FROM cbir_frames AS frame CROSS JOIN cbir_images ON id = frame.image_id
WHERE NOT instr(features, ?);

-- name: select_video_files
-- The columns after `id` are the fields of `FileStat`.
SELECT id, CAST(path AS TEXT), size, mtime_ns, inode, ctime_ns, is_link FROM cbir_videos
WHERE id IN (SELECT value FROM json_each(?)) AND file_status IS NULL ORDER BY path;

-- name: select_still_candidates
-- Each video that has a still or may have one, with the files whose paths differ from its own only after its last dot.
-- The seconds are from the still's date to the video's, or NULL if either has none.
SELECT video.id, video.still_image_id, image.id, CAST(image.path AS TEXT), video.stem,
    strftime('%s', video.taken_at) - strftime('%s', image.taken_at)
FROM (SELECT *, rtrim(path, replace(path, '.', '')) AS stem FROM cbir_videos) AS video
LEFT JOIN cbir_images AS image
    ON image.path > video.stem AND image.path < substr(video.stem, 1, length(video.stem) - 1) || '/'
    AND image.mtime_ns IS NOT NULL AND +image.file_status IS video.file_status AND video.duration <= ?1
WHERE video.duration <= ?1 OR video.still_image_id IS NOT NULL
ORDER BY video.id, image.id;

-- name: set_still
UPDATE cbir_videos SET still_image_id = ? WHERE id = ?;
