-- The Datasette plugin's queries on videos. The casts guard against values of other types in an untrusted database.

-- name: select_view_models
SELECT image_id, CAST(path AS TEXT), CAST(size AS INTEGER), hex(substr(hash, 1, 4)),
       id, CAST(seconds AS REAL), CAST(ifnull(duration, 0) AS REAL), CAST(still_image_id AS INTEGER)
FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id IN (SELECT value FROM json_each(?));

-- name: select_file
-- The columns after `hash` are the fields of `FileStat`.
SELECT CAST(hash AS BLOB), CAST(path AS TEXT), size, mtime_ns, inode, ctime_ns FROM cbir_videos WHERE id = ?;

-- name: select_group_members
-- The members of each group of a search, which is a video with any still. A still comes first, and then frames by time.
SELECT CAST(id AS INTEGER), dense_rank() OVER (ORDER BY video_group)
FROM {groups_subquery} LEFT JOIN cbir_frames ON image_id = id ORDER BY seconds, id;

-- name: select_frame_ids
SELECT image_id FROM cbir_frames WHERE video_id = ? ORDER BY seconds;

-- name: select_live_photo_frame_id
SELECT image_id FROM cbir_videos JOIN cbir_frames ON video_id = id WHERE still_image_id = ? ORDER BY seconds LIMIT 1;
