-- Statements for the optional channels.

-- name: select_pending_ids
-- The parameter is a marker that a features blob contains only if it has the channel.
SELECT group_concat(id) FROM cbir_images WHERE NOT instr(features, ?);

-- name: count_untrashed
SELECT count(*) FROM cbir_images WHERE id IN (SELECT value FROM json_each(?)) AND file_status IS NOT 'trashed';

-- name: select_features_to_embed
-- While a row is missing, a new row may yet be merged into it and take its channels, so the backfill decides later.
SELECT CAST(features AS BLOB) FROM cbir_images
WHERE id = ? AND hash = ? AND NOT EXISTS (SELECT 1 FROM cbir_images WHERE file_status = 'missing');

-- name: replace_features
-- Another program may have changed the row while the model ran.
UPDATE cbir_images SET features = :new WHERE id = :id AND features = :old;

-- name: select_custom_channels
SELECT substr(key, length('vectors:') + 1), value FROM cbir_meta
WHERE key GLOB 'vectors:*' AND typeof(value) = 'integer' AND value BETWEEN 1 AND ? ORDER BY key;

-- name: delete_meta_key
DELETE FROM cbir_meta WHERE key = ?;

-- name: select_hash_and_features
SELECT CAST(hash AS BLOB), CAST(features AS BLOB) FROM cbir_images WHERE id = ?;
