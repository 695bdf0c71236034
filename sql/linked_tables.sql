-- Statements on a user's table that holds images, and on the link table that maps its records to image ids.
-- `TableSource.format_query` substitutes the quoted names. {keys} are the record's key columns, and {link_keys} those of
-- the link table. A link is *dirty* if its image_id is NULL: its record changed, and no ingest has verified it since.
-- The text of the triggers, including their comments, is compared verbatim with the database's.

-- name: select_sources
SELECT value FROM cbir_meta WHERE key GLOB 'table:*' ORDER BY key;

-- name: select_source_entries
SELECT key, value FROM cbir_meta WHERE key GLOB 'table:*' ORDER BY key;

-- name: select_schema_objects
SELECT type, name, tbl_name FROM sqlite_master WHERE type IN ('table', 'view', 'trigger');

-- name: select_link_table_names
SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'cbir_of_*';

-- name: select_table_or_view
SELECT name, type FROM sqlite_schema WHERE name = ? COLLATE NOCASE AND type IN ('table', 'view');

-- name: select_user_table_names
SELECT name FROM sqlite_schema WHERE type IN ('table', 'view') AND name NOT GLOB 'cbir_*' AND name NOT GLOB 'sqlite_*';

-- name: select_columns
SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden != 1 ORDER BY cid;

-- name: is_indexed
SELECT 1 FROM pragma_index_list(?1) AS list, pragma_index_info(list.name) AS info
WHERE info.seqno = 0 AND info.name = ?2 AND NOT list.partial;

-- name: select_unique_index_columns
SELECT list.name, info.name, upper(info.coll) FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name) AS info
WHERE list."unique" AND NOT list.partial AND info.key ORDER BY list.name;

-- name: is_virtual
SELECT rootpage = 0 FROM sqlite_schema WHERE name = ? AND type = 'table';

-- name: select_triggers
SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' AND name IN (?1 || '_inserted', ?1 || '_updated', ?1 || '_deleted');

-- name: select_duplicate_key
SELECT {keys} FROM {table} WHERE {has_key} GROUP BY {keys} HAVING count(*) > 1 LIMIT 1;

-- name: create_link_table
CREATE TABLE {link} (
    last_image_id INTEGER PRIMARY KEY,
    image_id INTEGER UNIQUE,  -- The same, but NULL from a change to the record until an ingest has checked it.
    {key_definitions},
    file TEXT,                -- What the record's column holds, if that is a path.
    file_state TEXT
);

-- name: create_keys_index
CREATE INDEX {keys_index} ON {link} ({bare_link_keys});

-- name: create_files_index
CREATE INDEX {files_index} ON {link} (file) WHERE file IS NOT NULL;

-- name: create_table_index
CREATE INDEX IF NOT EXISTS {table_index} ON {table} ({bare_keys});

-- name: on_inserted
CREATE TRIGGER {inserted} AFTER INSERT ON {table} BEGIN
    -- A key may be used again, and OR REPLACE removes a record without firing the trigger for deletions.
    UPDATE {link} SET image_id = NULL WHERE ({bare_link_keys}) = ({new_keys});
END;

-- name: on_updated
CREATE TRIGGER {updated} AFTER UPDATE ON {table}
WHEN old.{bare_column} IS NOT new.{bare_column} COLLATE BINARY OR ({old_keys}) IS NOT ({new_keys}) BEGIN
    UPDATE {link} SET image_id = NULL WHERE ({bare_link_keys}) = ({new_keys});
    UPDATE {link} SET ({bare_link_keys}) = ({new_keys}),
        image_id = CASE WHEN old.{bare_column} IS new.{bare_column} COLLATE BINARY THEN image_id END
    WHERE ({bare_link_keys}) = ({old_keys});
END;

-- name: on_deleted
CREATE TRIGGER {deleted} AFTER DELETE ON {table} BEGIN
    UPDATE {link} SET image_id = NULL WHERE ({bare_link_keys}) = ({old_keys});
END;

-- name: select_records
-- For each linked image in :ids: the stored size, hash and file, and its record's current value, title and key.
SELECT link.last_image_id, image.size, image.hash, link.file, link.file_state,
    CASE WHEN typeof({column}) IN ('blob', 'text') THEN {column} END,
    {title}, {keys}
FROM json_each(:ids) AS requested
CROSS JOIN {link} AS link ON link.last_image_id = requested.value
CROSS JOIN cbir_images AS image ON image.id = link.last_image_id
LEFT JOIN {table} ON ({keys}) = ({link_keys}) AND (link.image_id IS NOT NULL OR NOT EXISTS (
    -- A record that reuses a key may hold the same content as its predecessor. It must still match only one image.
    SELECT 1 FROM {link} AS other CROSS JOIN cbir_images AS other_image ON other_image.id = other.last_image_id
    WHERE ({other_keys}) = ({link_keys}) AND other_image.hash = image.hash AND other.file IS link.file
        AND (other.image_id IS NOT NULL OR other_image.id < image.id)
));

-- name: filter_linked_ids
SELECT last_image_id FROM {link} WHERE last_image_id IN (SELECT value FROM json_each(?));

-- name: select_all_linked_ids
SELECT group_concat(last_image_id) FROM {link};

-- name: select_stale_ids
-- The images whose records are deleted, or hold another path or a blob of another size. No blob is read for this.
SELECT group_concat(last_image_id) FROM {link} AS link WHERE (:check_all OR link.image_id IS NULL) AND NOT EXISTS (
    SELECT 1 FROM {table} WHERE ({keys}) = ({link_keys}) AND CASE typeof({column})
        WHEN 'text' THEN link.file = {column}
        WHEN 'blob' THEN link.file IS NULL
            AND length({column}) = (SELECT size FROM cbir_images WHERE id = link.last_image_id)
    END
);

-- name: select_ids_by_key
SELECT last_image_id FROM {link} AS link WHERE ({link_keys}) = ({key_placeholders}) ORDER BY image_id IS NULL, 1;

-- name: is_linked
cbir_images.id IN (SELECT last_image_id FROM {link});

-- name: linked_ids_subquery
(SELECT last_image_id AS id FROM {link});

-- name: evaluate_in_record
(SELECT (
{expression}
) FROM {table} WHERE ({keys}) = ({image_key_query}));

-- name: probe_collation
-- A compound SELECT takes the collation of its first arm, so the count is 6 for BINARY, 5 for NOCASE and 4 for RTRIM.
SELECT (SELECT count(*) FROM (SELECT (
{expression}
) FROM {table} WHERE 0 UNION VALUES ('a'), ('A'), ('b'), ('b '), ('c'), ('c '))) FROM cbir_images LIMIT 1;

-- name: select_image_key
SELECT {link_keys} FROM {link} AS link WHERE link.last_image_id = cbir_images.id;

-- name: select_paths
SELECT {column} FROM {table} WHERE typeof({column}) = 'text';

-- name: select_records_with_links
-- Each record that has an image, with its link if any. No blob is read for this.
SELECT typeof({column}), CASE typeof({column}) WHEN 'blob' THEN length({column}) ELSE {column} END,
    link.last_image_id, link.image_id, link.file, link.file_state, image.size, image.hash, image.sidecar_mtime_ns,
    {keys}
FROM {table}
LEFT JOIN {link} AS link ON link.last_image_id = (
    SELECT last_image_id FROM {link} AS link WHERE ({link_keys}) = ({keys}) ORDER BY image_id IS NULL LIMIT 1
)
LEFT JOIN cbir_images AS image ON image.id = link.last_image_id
WHERE {column} IS NOT NULL;

-- name: select_value_by_key
SELECT {column} FROM {table} WHERE ({keys}) = ({key_placeholders});

-- name: select_value_by_image_id
SELECT {column} FROM {table} WHERE ({keys}) = (SELECT {link_keys} FROM {link} AS link WHERE link.last_image_id = ?);

-- name: delete_dangling_links
DELETE FROM {link} WHERE last_image_id NOT IN (SELECT id FROM cbir_images);

-- name: mark_all_dirty
UPDATE {link} SET image_id = NULL;

-- name: mark_dirty
UPDATE {link} SET image_id = NULL WHERE last_image_id = ?;

-- name: mark_orphans_dirty
UPDATE {link} AS link SET image_id = NULL WHERE image_id IS NOT NULL AND last_image_id NOT IN (
    SELECT link.last_image_id FROM {table} CROSS JOIN {link} AS link ON ({link_keys}) = ({keys}) WHERE {column} IS NOT NULL
);

-- name: write_link
INSERT OR REPLACE INTO {link} VALUES (?1, ?1, {key_placeholders}, ?, ?);

-- name: select_dirty_ids
SELECT group_concat(last_image_id) FROM {link} WHERE image_id IS NULL;

-- name: select_dirty_id_by_content
SELECT image.id FROM cbir_images AS image CROSS JOIN {link} AS link ON link.last_image_id = image.id
WHERE image.size = ? AND image.hash = ? AND link.image_id IS NULL ORDER BY image.id LIMIT 1;

-- name: select_dirty_path_by_key
SELECT path FROM {link} AS link CROSS JOIN cbir_images ON id = link.last_image_id
WHERE ({link_keys}) = ({key_placeholders}) AND link.image_id IS NULL;

-- name: select_added_image
SELECT id, hash FROM cbir_images WHERE path = ? AND mtime_ns IS NULL;

-- name: update_image_path
UPDATE cbir_images SET path = ? WHERE id = ?;

-- name: delete_failures
DELETE FROM cbir_failures WHERE path > ? AND path < ?;

-- name: delete_link
DELETE FROM {link} WHERE last_image_id = ?;

-- name: probe_table
SELECT {column}, {title}, {keys} FROM {table} LIMIT 0;

-- name: probe_link
SELECT last_image_id FROM {link} LIMIT 0;

-- name: has_lost_all_records
-- True if there are links, and none has a record with its path or with a blob of its size. No blob is read for this.
SELECT EXISTS (SELECT 1 FROM {link}) AND NOT EXISTS (
    SELECT 1 FROM {table} CROSS JOIN {link} AS link ON ({link_keys}) = ({keys})
    WHERE CASE typeof({column})
        WHEN 'text' THEN link.file = {column}
        WHEN 'blob' THEN length({column}) = (SELECT size FROM cbir_images WHERE id = link.last_image_id)
    END
);

-- name: is_unclaimed
-- True for an image that is not a file, and for which {is_claimed} is false.
(cbir_images.mtime_ns IS NULL AND NOT ({is_claimed}));

-- name: relink_orphans
-- Refills a link table that was dropped. The links are dirty, so the ingest matches each image or deletes it.
INSERT INTO {link} (last_image_id) SELECT id FROM cbir_images WHERE path > ? AND path < ? AND mtime_ns IS NULL;

-- name: filter_by_table
-- Like `evaluate_in_record`, but driven by the user's table and its indexes, which is faster for all images at once.
cbir_images.id IN (SELECT last_image_id FROM {link} AS link WHERE ({link_keys}) IN (SELECT {keys} FROM {table} WHERE (
{expression}
)));

-- name: clear_file_states
UPDATE {link} SET file_state = NULL;

-- name: select_any_file
SELECT file FROM {link} WHERE file IS NOT NULL LIMIT 1;
