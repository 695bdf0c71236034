-- Applies the changes that the triggers would have made while they were missing.

-- An image that was deleted meanwhile left orphaned centroids, and its id must not be reused.
INSERT INTO cbir_meta
SELECT 'last_deleted_id', max(image_id) FROM cbir_centroids WHERE image_id NOT IN (SELECT id FROM cbir_images)
GROUP BY 1
ON CONFLICT DO UPDATE SET value = max(value, excluded.value);

DELETE FROM cbir_clusters WHERE image_id NOT IN (SELECT id FROM cbir_images);
DELETE FROM cbir_centroids WHERE image_id NOT IN (SELECT id FROM cbir_images);
DELETE FROM cbir_outdated WHERE image_id NOT IN (SELECT id FROM cbir_images);
DELETE FROM cbir_choices WHERE image_id NOT IN (SELECT id FROM cbir_images);
DELETE FROM cbir_trash WHERE image_id NOT IN (SELECT id FROM cbir_images);
DELETE FROM cbir_frames WHERE image_id NOT IN (SELECT id FROM cbir_images) OR video_id NOT IN (SELECT id FROM cbir_videos);
UPDATE cbir_videos SET still_image_id = NULL WHERE still_image_id NOT IN (SELECT id FROM cbir_images);

DELETE FROM cbir_comparisons;
DELETE FROM cbir_packed;
UPDATE cbir_chunks SET stamp = random();

INSERT OR IGNORE INTO cbir_unindexed SELECT id FROM cbir_images UNION SELECT rowid FROM cbir_metadata_fts;
