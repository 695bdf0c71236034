-- Statements for `lookup` and `duplicates`.

-- name: select_images
-- The casts guard against values of other types, which an external writer may have stored.
SELECT id, CAST(path AS TEXT), CAST(width AS INTEGER), CAST(height AS INTEGER), CAST(size AS INTEGER),
    CAST(mtime_ns AS INTEGER), CAST(hash AS BLOB), CAST(taken_at AS TEXT), inode, ctime_ns, features
FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id;

-- name: select_ids_by_content
SELECT id FROM cbir_images WHERE size = ? AND hash = ? ORDER BY id;

-- name: select_identical_id_groups
SELECT group_concat(id) FROM cbir_images WHERE hash IS NOT NULL GROUP BY size, hash HAVING count(*) > 1;

-- name: select_paths
SELECT CAST(path AS TEXT) FROM cbir_images;

-- name: select_chunk_keypoints
SELECT image_id, points FROM cbir_keypoints WHERE image_id BETWEEN :chunk << 12 AND (:chunk << 12) + 4095;

-- name: select_image_keypoints
SELECT points FROM cbir_keypoints WHERE image_id = ?;

-- name: select_chunk_long_ids
-- The condition is that of the index cbir_images_long.
SELECT id FROM cbir_images
WHERE id BETWEEN :chunk << 12 AND (:chunk << 12) + 4095 AND max(width, height) >= 3 * min(width, height);

-- name: select_chunk_tiles
SELECT image_id, points FROM cbir_tiles WHERE image_id BETWEEN :chunk << 12 AND (:chunk << 12) + 4095;

-- name: select_strip
SELECT CAST(jpeg AS BLOB) FROM cbir_strips WHERE image_id = ?;
