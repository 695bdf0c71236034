-- Statements on cbir_metadata_fts. An entry is valid only while its image is not in cbir_unindexed.

-- name: select_matching_ids
SELECT json_group_array(rowid) FROM cbir_metadata_fts
WHERE cbir_metadata_fts MATCH ? AND rowid NOT IN (SELECT image_id FROM cbir_unindexed);

-- name: select_unindexed_ids
SELECT image_id FROM cbir_unindexed WHERE image_id > ? ORDER BY image_id LIMIT 4096;

-- name: select_texts
-- A frame has the path of its video, without the fragment.
SELECT id, CAST(coalesce(
        (SELECT path FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id = cbir_images.id), path
    ) AS TEXT), CAST(metadata.title AS TEXT), CAST(metadata.caption AS TEXT),
    CAST(metadata.city AS TEXT), CAST(metadata.state AS TEXT), CAST(metadata.country AS TEXT)
FROM cbir_images LEFT JOIN cbir_metadata AS metadata ON metadata.image_id = id
WHERE id IN (SELECT value FROM json_each(?))
ORDER BY id;

-- name: select_keywords
SELECT image_id, kind, CAST(keyword AS TEXT), is_private FROM cbir_keywords
WHERE image_id IN (SELECT value FROM json_each(?));

-- name: delete_entries
DELETE FROM cbir_metadata_fts WHERE rowid IN (SELECT value FROM json_each(?));

-- name: insert_entry
INSERT INTO cbir_metadata_fts (rowid, path, title, caption, keywords, people, places) VALUES (?, ?, ?, ?, ?, ?, ?);

-- name: dequeue_images
DELETE FROM cbir_unindexed WHERE image_id IN (SELECT value FROM json_each(?));

-- name: has_entries_of_deleted_images
SELECT 1 FROM cbir_unindexed
WHERE image_id NOT IN (SELECT id FROM cbir_images) AND EXISTS (SELECT 1 FROM cbir_metadata_fts WHERE rowid = image_id)
LIMIT 1;

-- name: rebuild_index
-- Deleting an entry only appends a marker that repeats its terms. A rebuild retains neither.
INSERT INTO cbir_metadata_fts (cbir_metadata_fts) VALUES ('rebuild');
