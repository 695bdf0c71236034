-- Statements on the stored metadata, and on the queues in cbir_outdated that are not those of an extractor:
--   'headers'   the date and the metadata are to be read again, with the sidecars
--   'features'  an earlier release may have decoded the image wrongly, which its headers will show
--   'places'    the place names are to be looked up from the coordinates

-- name: queue_image
INSERT OR IGNORE INTO cbir_outdated SELECT id, ?2 FROM cbir_images WHERE id = ?1;

-- name: queue_migrated_images
-- An image without a hash was added as pixels or as features, and has no original.
INSERT OR IGNORE INTO cbir_outdated
SELECT id, queue.column1 FROM cbir_images, (VALUES ('features'), ('headers')) AS queue WHERE hash IS NOT NULL;

-- name: select_queued_ids
SELECT group_concat(image_id) FROM cbir_outdated WHERE extractor = ?;

-- name: select_originals
-- The images that may have an original: a file, or, if ?2 is true, a row of a linked table.
SELECT id, hash, CAST(path AS TEXT), size, mtime_ns, inode, ctime_ns FROM cbir_images
WHERE id IN (SELECT value FROM json_each(?1)) AND (?2 OR mtime_ns IS NOT NULL) AND file_status IS NULL
ORDER BY id;

-- name: has_hash
SELECT 1 FROM cbir_images WHERE id = ? AND hash = ?;

-- name: replace_features
UPDATE cbir_images SET width = ?, height = ?, features = ?, vq_code = NULL WHERE id = ?;

-- name: has_metadata
SELECT EXISTS (SELECT 1 FROM cbir_metadata) OR EXISTS (SELECT 1 FROM cbir_keywords);

-- name: delete_metadata
DELETE FROM cbir_metadata;

-- name: delete_keywords
DELETE FROM cbir_keywords;

-- name: delete_queued_places
DELETE FROM cbir_outdated WHERE extractor = 'places';

-- name: select_queued_positions
SELECT image_id, latitude, longitude, CAST(city AS TEXT), CAST(state AS TEXT), CAST(country AS TEXT),
    (SELECT json_group_array(CAST(keyword AS TEXT)) FROM cbir_keywords WHERE image_id = queue.image_id)
FROM cbir_outdated AS queue CROSS JOIN cbir_metadata USING (image_id)
WHERE image_id > ? AND extractor = 'places' AND latitude BETWEEN -90 AND 90 AND longitude BETWEEN -180 AND 180
ORDER BY image_id LIMIT 1000;

-- name: set_place_names
-- The latitude is checked because another process may have replaced the row.
UPDATE cbir_metadata SET city = ?, state = ?, country = ? WHERE image_id = ? AND latitude = ?;

-- name: mark_keyword_private
UPDATE cbir_keywords SET is_private = 1 WHERE image_id = ? AND keyword = ?;

-- name: has_unindexed_names
SELECT 1 FROM cbir_unindexed AS queue
WHERE EXISTS (SELECT 1 FROM cbir_keywords WHERE image_id = queue.image_id)
    OR EXISTS (SELECT 1 FROM cbir_metadata WHERE image_id = queue.image_id AND coalesce(city, state, country) NOT NULL)
LIMIT 1;

-- name: select_public_keywords
SELECT DISTINCT keyword FROM cbir_keywords NOT INDEXED WHERE is_private = 0 AND typeof(keyword) = 'text';

-- name: select_people
SELECT DISTINCT keyword FROM cbir_keywords NOT INDEXED WHERE kind = 'person' AND typeof(keyword) = 'text';

-- name: select_place_names
WITH places AS (SELECT DISTINCT city, state, country FROM cbir_metadata)
SELECT name FROM (SELECT city AS name FROM places UNION SELECT state FROM places UNION SELECT country FROM places)
WHERE typeof(name) = 'text';

-- name: mark_keyword_private_everywhere
UPDATE cbir_keywords SET is_private = 1 WHERE keyword = ? AND is_private = 0;
