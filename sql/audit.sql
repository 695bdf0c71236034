-- name: select_images
SELECT id, width, height FROM cbir_images WHERE file_status IS NULL OR file_status = 'offline' ORDER BY id;

-- name: select_quality
SELECT image_id, sharpness, brightness, contrast FROM cbir_quality;

-- name: select_failures
SELECT CAST(path AS TEXT), kind, error, image_type FROM cbir_failures ORDER BY path;
