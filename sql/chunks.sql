-- name: select_version_tokens
-- Each chunk that may contain images, in order, with its version token (`stamp`), or NULL if that is missing.
WITH RECURSIVE walk (chunk) AS (
    SELECT min(id) >> 12 FROM cbir_images
    UNION ALL
    SELECT coalesce(
        (SELECT chunk FROM cbir_chunks WHERE chunk = walk.chunk + 1),
        (SELECT min(id) >> 12 FROM cbir_images WHERE id > (walk.chunk << 12) + 4095)
    ) FROM walk WHERE walk.chunk IS NOT NULL
)
SELECT chunk, stamp FROM walk LEFT JOIN cbir_chunks USING (chunk) WHERE chunk IS NOT NULL;

-- name: select_chunks_without_tokens
WITH RECURSIVE walk (chunk) AS (
    SELECT min(id) >> 12 FROM cbir_images
    UNION ALL
    SELECT (SELECT min(id) >> 12 FROM cbir_images WHERE id > (walk.chunk << 12) + 4095)
    FROM walk WHERE walk.chunk IS NOT NULL
)
SELECT chunk, NULL FROM walk WHERE chunk IS NOT NULL;

-- name: are_tokens_maintained
-- True if these tables exist, with the triggers that every format defines.
SELECT count(*) = 9 FROM sqlite_schema
WHERE name GLOB tbl_name || '*' AND (type = 'trigger' OR rootpage > 0) AND name IN (
    'cbir_chunks', 'cbir_packed', 'cbir_chunks_restamped', 'cbir_chunks_deleted', 'cbir_images_inserted',
    'cbir_images_updated', 'cbir_images_deleted', 'cbir_images_replacing', 'cbir_images_renaming'
);

-- name: select_collection_version
SELECT group_concat(stamp) FROM cbir_chunks;

-- name: insert_version_token
INSERT OR IGNORE INTO cbir_chunks VALUES (?, random());

-- name: select_features
SELECT id, features FROM cbir_images WHERE id BETWEEN :chunk << 12 AND (:chunk << 12) + 4095 ORDER BY id;

-- name: select_packed_section
SELECT data FROM cbir_packed WHERE chunk = ? AND section = ?;

-- name: select_unpacked_chunks
-- The last chunk is excluded until it is full, because every new image would rewrite it.
SELECT chunk FROM cbir_chunks
WHERE chunk < (SELECT max(id) + 1 FROM cbir_images) >> 12 AND chunk NOT IN (SELECT chunk FROM cbir_packed);

-- name: write_packed_section
INSERT OR REPLACE INTO cbir_packed VALUES (?, ?, ?);
