-- Queries that identify the image in a cell of Datasette's tables and query results.

-- name: select_ids_by_path
SELECT id FROM cbir_images WHERE path = ?;

-- name: select_ids_by_linked_file
SELECT last_image_id FROM {link} WHERE file = ?;

-- name: select_all_features
SELECT id, features FROM cbir_images;
