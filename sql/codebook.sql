-- name: select_codewords
SELECT codeword FROM cbir_codebook ORDER BY code;

-- name: delete_codewords
DELETE FROM cbir_codebook;

-- name: insert_codeword
INSERT INTO cbir_codebook VALUES (?, ?);

-- name: select_image_ids
SELECT group_concat(id) FROM cbir_images;

-- name: select_rows_without_code
SELECT id, features FROM cbir_images WHERE vq_code IS NULL AND id > ? ORDER BY id LIMIT 4096;

-- name: set_code
UPDATE cbir_images SET vq_code = ?1 WHERE id = ?2 AND vq_code IS NOT ?1;

-- name: has_rows_without_code
SELECT EXISTS (SELECT 1 FROM cbir_images WHERE vq_code IS NULL);
