-- Queries of the Datasette plugin. {condition} is 1, or a conjunction of the where_ conditions below.
-- Saved SQL links contain the where_ conditions, which is_builtin_condition compares verbatim, so do not reword them.
-- :name and :name_apart are the GLOB patterns of the NFC and the NFD form of a name.

-- name: where_folder
path >= :folder AND path < :folder_end;

-- name: where_name
((path GLOB :name OR path GLOB :name_apart) AND EXISTS (
      -- In the path of a frame, the text must precede the fragment.
      SELECT 1 FROM (SELECT substr(path, length(rtrim(path, replace(path, '/', ''))) + 1) AS file_name,
          iif(hash IS NULL AND path GLOB '*#t=[0-9]*', '#t=*', '') AS fragment)
      WHERE file_name GLOB :name || fragment OR file_name GLOB :name_apart || fragment));

-- name: where_taken_from
taken_at >= :taken_from;

-- name: where_taken_to
substr(taken_at, 1, length(:taken_to)) <= :taken_to;

-- name: where_family
vq_code = :family;

-- name: where_match
id IN (SELECT value FROM json_each(cbir_match_json(:match)));

-- name: where_near
id IN (SELECT value FROM json_each(cbir_near_json(:near)));

-- name: where_camera
id IN (SELECT image_id FROM cbir_metadata WHERE model = :camera);

-- name: where_rating
id IN (SELECT image_id FROM cbir_metadata WHERE rating >= CAST(:rating AS INTEGER));

-- name: where_place
id IN (SELECT image_id FROM cbir_metadata WHERE :place IN (city, state, country));

-- name: where_id_in_list
id IN (SELECT value FROM json_each(:ids));

-- name: where_not_stale
id NOT IN (SELECT value FROM json_each(:stale));

-- name: where_not_trashed
-- The subquery reads the partial index. A test of file_status itself would read every row past its features.
id NOT IN (SELECT id FROM cbir_images WHERE file_status = 'trashed');

-- name: has_trashed_images
SELECT 1 FROM cbir_images WHERE file_status = 'trashed' LIMIT 1;

-- name: select_sort_keys
SELECT id, CAST(path AS TEXT), ifnull(CAST(taken_at AS TEXT), '') FROM cbir_images WHERE {condition} ORDER BY id;

-- name: select_sort_key_by_id
SELECT CAST(path AS TEXT), ifnull(CAST(taken_at AS TEXT), '') FROM cbir_images WHERE id = ?;

-- name: select_family_by_id
SELECT vq_code FROM cbir_images WHERE id = ?;

-- name: select_file_by_id
SELECT path, size, hash, mtime_ns IS NOT NULL FROM cbir_images WHERE id = ?;

-- name: select_schema_text
SELECT group_concat(sql, ' ') FROM sqlite_master;

-- name: select_unsafe_extension_functions
-- The functions that plugins and extensions registered without the SQLITE_INNOCUOUS flag.
SELECT DISTINCT name FROM pragma_function_list WHERE NOT builtin AND NOT flags & 0x200000;

-- name: select_first_and_last_path
SELECT (SELECT min(path) FROM cbir_images WHERE path >= :folder AND path < :folder_end),
       (SELECT max(path) FROM cbir_images WHERE path >= :folder AND path < :folder_end);

-- name: select_next_subdirectory_path
SELECT path FROM cbir_images
WHERE path >= :after AND path < :folder_end AND instr(substr(path, length(:folder) + 1), '/')
ORDER BY path LIMIT 1;

-- name: select_direct_child_path
SELECT path FROM cbir_images
WHERE path >= :folder AND path < :folder_end AND NOT instr(substr(path, length(:folder) + 1), '/') LIMIT 1;

-- name: select_view_models
SELECT i.id, i.path, i.width, i.height, i.size, i.taken_at, i.vq_code, hex(substr(i.hash, 1, 4)),
       EXISTS (SELECT 1 FROM cbir_thumbnails WHERE image_id = i.id)
FROM json_each(?) AS requested CROSS JOIN cbir_images AS i ON i.id = requested.value
ORDER BY requested.key;

-- name: select_palettes
SELECT image_id, hex, share, l, u, v FROM cbir_clusters
WHERE image_id IN (SELECT value FROM json_each(?))
ORDER BY image_id, rank;

-- name: select_thumbnail
SELECT jpeg FROM cbir_thumbnails WHERE image_id = ?;

-- name: select_families
SELECT group_concat(id) FROM cbir_images WHERE vq_code IS NOT NULL AND {condition} GROUP BY vq_code;

-- name: select_id_by_features
SELECT cbir_images.id FROM json_each(:ids) AS requested CROSS JOIN cbir_images ON cbir_images.id = requested.value WHERE features = :value;

-- name: select_id_by_thumbnail
SELECT image_id FROM json_each(:ids) AS requested CROSS JOIN cbir_thumbnails ON image_id = requested.value WHERE jpeg = :value;

-- name: select_id_by_content
SELECT id FROM cbir_images WHERE size = ? AND hash = ?;

-- name: select_thumbnails_by_size
SELECT image_id, jpeg FROM cbir_thumbnails WHERE length(jpeg) = ?;

-- name: select_denied_tables
-- Deny rules, in the row format of Datasette 1.0's permission_resources_sql hook.
SELECT json_extract(value, '$[0]') AS parent, json_extract(value, '$[1]') AS child, 0 AS allow,
       'It holds data of a table that the actor may not view' AS reason
FROM json_each(:sqlcbir_denied);

-- name: has_metadata_index
SELECT 1 FROM sqlite_master WHERE name = 'cbir_metadata_fts';

-- name: select_metadata
SELECT CAST(title AS TEXT), CAST(caption AS TEXT), CAST(creator AS TEXT), rating,
       CAST(make AS TEXT), CAST(model AS TEXT), CAST(lens AS TEXT),
       focal_length, focal_length_35mm, f_number, exposure_time, iso, latitude, longitude, altitude,
       CAST(city AS TEXT), CAST(state AS TEXT), CAST(country AS TEXT)
FROM cbir_metadata WHERE image_id = ?;

-- name: select_keywords
SELECT kind, CAST(keyword AS TEXT) FROM cbir_keywords WHERE image_id = ? ORDER BY keyword;

-- name: select_camera_ids
SELECT model, group_concat(image_id) FROM cbir_metadata WHERE typeof(model) = 'text' AND model != '' GROUP BY model;

-- name: select_rating_ids
SELECT CAST(value AS TEXT), group_concat(image_id)
FROM json_each('[1, 2, 3, 4, 5]') CROSS JOIN cbir_metadata ON rating >= value GROUP BY value;

-- name: select_place_ids
SELECT name, group_concat(image_id) FROM (
  SELECT city AS name, image_id FROM cbir_metadata
  UNION ALL SELECT state, image_id FROM cbir_metadata WHERE state IS NOT city
  UNION ALL SELECT country, image_id FROM cbir_metadata WHERE country IS NOT city AND country IS NOT state
)
WHERE typeof(name) = 'text' AND name != '' GROUP BY name;

-- name: select_table_names
SELECT lower(name) FROM sqlite_master WHERE type = 'table';

-- name: select_views
SELECT lower(name), sql FROM sqlite_master WHERE type = 'view';

-- name: has_private_values
-- The index keeps the words of rows that another client changed, until sqlcbir next writes.
SELECT EXISTS (SELECT 1 FROM cbir_metadata WHERE {condition})
    OR EXISTS (SELECT 1 FROM cbir_keywords WHERE NOT (kind IS 'keyword' AND is_private IS 0))
    OR EXISTS (SELECT 1 FROM cbir_metadata_fts WHERE people != '' OR places != '');

-- name: create_public_keywords_view
-- SQLite may evaluate the caller's conditions before this one, and their errors quote values, so each column is masked too.
CREATE TEMP VIEW cbir_keywords AS
SELECT image_id, 'keyword' AS kind, CAST(iif(kind = 'keyword' AND is_private = 0, keyword, NULL) AS TEXT) AS keyword,
       0 AS is_private
FROM main.cbir_keywords AS stored WHERE stored.kind = 'keyword' AND stored.is_private = 0;

-- name: select_max_id
SELECT max(id) FROM cbir_images;

-- name: trigger_progress_handler
-- Runs over 1,000 VM instructions, the interval at which Datasette's progress handler checks the time limit.
WITH RECURSIVE counter(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM counter WHERE n < 200)
SELECT max(n) FROM counter;

-- name: search_via_order_by
SELECT id, jpeg AS thumbnail, path, score
FROM (
  SELECT id, path,
         cbir_sim(features, (SELECT features FROM cbir_images WHERE id = :id), :weights) AS score
  FROM cbir_images
  WHERE {condition}
  ORDER BY score DESC, id
  LIMIT :k
)
LEFT JOIN cbir_thumbnails ON image_id = id
ORDER BY score DESC, id;

-- name: search_via_json
SELECT i.id, t.jpeg AS thumbnail, i.path, json_extract(hit.value, '$.score') AS score
FROM json_each(cbir_search_json(NULL, :k, {options})) AS hit
CROSS JOIN cbir_images AS i ON i.id = json_extract(hit.value, '$.id')
LEFT JOIN cbir_thumbnails AS t ON t.image_id = i.id
ORDER BY hit.key;

-- name: options_with_id_list
json_set(:options, '$.params.ids', (
  SELECT '' || json_group_array(id) FROM cbir_images
  WHERE {condition}
));
