-- Statements behind the retention rules and the trash. For a video, cbir_videos replaces cbir_images in those that take
-- a :file_id.

-- name: select_choices
SELECT image_id, choice FROM cbir_choices;

-- name: delete_choice
DELETE FROM cbir_choices WHERE image_id = ?;

-- name: insert_choice
INSERT INTO cbir_choices (image_id, choice) SELECT id, ?2 FROM cbir_images WHERE id = ?1;

-- name: select_path_range
SELECT (SELECT min(path) FROM cbir_images WHERE path > ?1 AND path < ?2),
    (SELECT max(path) FROM cbir_images WHERE path > ?1 AND path < ?2);

-- name: select_foreign_keys
-- Each foreign key from a user's table to one of our tables that has a row for an image: the user's table, our table,
-- its column with the image's id, and a JSON array of [our column, the user's column] pairs.
SELECT child.name, key."table", id_column.name, json_group_array(json_array(key_column.name, key."from"))
FROM sqlite_schema AS child, pragma_foreign_key_list(child.name) AS key,
    pragma_table_info(key."table") AS id_column, pragma_table_info(key."table") AS key_column
WHERE child.type = 'table' AND child.rootpage > 0 AND child.name NOT GLOB 'cbir_*' AND lower(key."table") GLOB 'cbir_*'
    AND id_column.name = iif(lower(key."table") IN ('cbir_images', 'cbir_videos'), 'id', 'image_id')
    AND iif(key."to" IS NULL, key_column.pk = key.seq + 1, lower(key_column.name) = lower(key."to"))
GROUP BY child.name, key.id;

-- name: select_referenced_ids
SELECT {id} FROM {parent} WHERE {id} IN (SELECT value FROM json_each(?)) AND ({key}) IN (SELECT {values} FROM {child});

-- name: select_trashed_ids
SELECT id FROM cbir_images WHERE file_status = 'trashed';

-- name: select_entries
-- The columns are the fields of `TrashEntry`. A NULL parameter selects all entries; an OR would prevent the key lookup.
SELECT image_id, CAST(directory AS TEXT), CAST(batch AS TEXT), CAST(relative_path AS TEXT), keeper_id,
    CAST(coalesce(
        (SELECT path FROM cbir_frames JOIN cbir_videos ON id = video_id WHERE image_id = keeper_id),
        (SELECT path FROM cbir_images WHERE id = cbir_trash.keeper_id), keeper_path
    ) AS TEXT),
    keeper_selection, trashed_at, state,
    CAST(coalesce(video.size, (SELECT size FROM cbir_images WHERE id = cbir_trash.image_id)) AS INTEGER), video.id
FROM cbir_trash LEFT JOIN cbir_frames USING (image_id) LEFT JOIN cbir_videos AS video ON video.id = video_id
WHERE image_id IN (SELECT value FROM json_each(coalesce(?1, (SELECT json_group_array(image_id) FROM cbir_trash))))
ORDER BY directory, relative_path, image_id;

-- name: select_frame_id_by_path
SELECT image_id FROM cbir_videos JOIN cbir_frames ON video_id = id WHERE path = ? ORDER BY seconds LIMIT 1;

-- name: has_interrupted_entries
SELECT 1 FROM cbir_trash WHERE state != 'trashed' LIMIT 1;

-- name: mark_trashed
-- Changes nothing if either image has been trashed or replaced since they were compared.
UPDATE cbir_images SET file_status = 'trashed'
WHERE id = :file_id AND path = :path AND hash = :hash AND file_status IS NOT 'trashed'
    AND EXISTS (SELECT 1 FROM cbir_images WHERE id = :keeper_file_id AND hash = :keeper_hash AND file_status IS NOT 'trashed')
RETURNING id;

-- name: insert_entry
INSERT OR REPLACE INTO cbir_trash (
    image_id, directory, batch, relative_path, keeper_id, keeper_path, keeper_selection, trashed_at, state
) VALUES (
    :image_id, :directory, :batch, :relative_path, :keeper_id, :keeper_path, :keeper_selection, :trashed_at, :state
);

-- name: set_state
UPDATE cbir_trash SET state = ?2 WHERE image_id = ?1;

-- name: set_directory
UPDATE cbir_trash SET directory = ?2 WHERE image_id = ?1;

-- name: delete_entry
DELETE FROM cbir_trash WHERE image_id = ?;

-- name: has_other_image
SELECT EXISTS (SELECT 1 FROM cbir_images WHERE path = :path AND id != :file_id AND file_status IS NOT 'trashed');

-- name: displace_other_image
-- Frees the path that a trashed image is returning to.
UPDATE cbir_images
SET path = path || ' (replaced, id ' || id || ')', file_status = iif(file_status = 'trashed', 'trashed', 'missing')
WHERE path = :path AND id != :file_id;

-- name: restore_image
UPDATE cbir_images SET path = :path, file_status = NULL WHERE id = :file_id;

-- name: mark_missing
UPDATE cbir_images SET file_status = 'missing' WHERE id = :file_id;

-- name: inherit_keeper
-- Before an entry is deleted, the entries that have its image as their keeper take its keeper instead.
UPDATE cbir_trash SET (keeper_id, keeper_path, keeper_selection) = (
    SELECT deleted.keeper_id, deleted.keeper_path, iif(
        cbir_trash.keeper_selection = 'among', 'among', coalesce(deleted.keeper_selection, cbir_trash.keeper_selection)
    )
    FROM cbir_trash AS deleted WHERE deleted.image_id = ?1
)
WHERE keeper_id = ?1;
