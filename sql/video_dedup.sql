-- Statements for `lookup` and `duplicates` on videos.

-- name: select_videos_by_frame
-- The casts guard against values of other types, which an external writer may have stored.
SELECT image_id, CAST(path AS TEXT), CAST(mtime_ns AS INTEGER), file_status, id, CAST(coalesce(duration, 0) AS REAL),
    still_image_id, CAST(width AS INTEGER), CAST(height AS INTEGER), CAST(size AS INTEGER), CAST(hash AS BLOB),
    CAST(taken_at AS TEXT)
FROM cbir_frames JOIN cbir_videos ON id = video_id
WHERE image_id IN (SELECT value FROM json_each(?)) ORDER BY image_id;

-- name: select_first_frame_ids
-- With min(), SQLite takes the bare column from the row that has the minimum.
SELECT image_id, min(seconds) FROM cbir_frames GROUP BY video_id;

-- name: select_first_frame_ids_by_size
SELECT image_id, min(seconds) FROM cbir_videos JOIN cbir_frames ON video_id = id WHERE size = ? GROUP BY id;

-- name: select_frame_times
SELECT image_id, CAST(seconds AS REAL) FROM cbir_frames WHERE video_id = ? ORDER BY seconds;
