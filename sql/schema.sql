-- The current format. Plain tables and triggers, so any SQLite from 3.37 reads and edits it without sqlcbir.
-- Before each write, the indexes and triggers are checked against this file, and recreated if they were lost.
-- The extractors' tables, such as cbir_thumbnails and cbir_keypoints, are declared in sqlcbir/extractors/registry.py.

CREATE TABLE cbir_meta (
    key TEXT PRIMARY KEY,
    value
) WITHOUT ROWID;

CREATE TABLE cbir_images (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path TEXT NOT NULL UNIQUE,  -- relative to the database's directory, with "/"; or the name given to Collection.add
    width INTEGER,              -- in pixels, upright
    height INTEGER,
    size INTEGER,               -- in bytes
    mtime_ns INTEGER,           -- NULL for an image that is not a file
    inode INTEGER,              -- distinguishes a moved file from a copy of it
    hash BLOB,                  -- the first 16 bytes of the encoded image's SHA-256
    taken_at TEXT,              -- "YYYY-MM-DD HH:MM:SS" by the camera's clock
    vq_code INTEGER,            -- the nearest codeword in cbir_codebook
    features BLOB NOT NULL,
    ctime_ns INTEGER,           -- shows a change that kept the file's size and time
    is_link INTEGER,            -- 1 if the path is a symbolic link, and the other columns describe its target
    sidecar_mtime_ns INTEGER,   -- a hash of the sidecars' sizes and times, if there are any
    file_status TEXT            -- NULL, "trashed", or what the last ingest found: "missing", "offline" or "excluded"
);
CREATE INDEX cbir_images_by_content ON cbir_images (size, hash);
CREATE INDEX cbir_images_by_vq_code ON cbir_images (vq_code);
CREATE INDEX cbir_images_by_status ON cbir_images (file_status) WHERE file_status IS NOT NULL;
CREATE INDEX cbir_images_long ON cbir_images (id) WHERE max(width, height) >= 3 * min(width, height);

CREATE TABLE cbir_clusters (
    image_id INTEGER NOT NULL REFERENCES cbir_images (id) ON DELETE CASCADE,
    rank INTEGER NOT NULL,      -- from 1, the largest
    l REAL NOT NULL,
    u REAL NOT NULL,
    v REAL NOT NULL,
    share REAL NOT NULL,        -- of the image's pixels
    hex TEXT NOT NULL,
    PRIMARY KEY (image_id, rank)
) WITHOUT ROWID;

CREATE TABLE cbir_centroids (
    image_id INTEGER PRIMARY KEY REFERENCES cbir_images (id) ON DELETE CASCADE,
    r12 REAL, r13 REAL, r14 REAL, r23 REAL, r24 REAL, r34 REAL,
    g12 REAL, g13 REAL, g14 REAL, g23 REAL, g24 REAL, g34 REAL,
    b12 REAL, b13 REAL, b14 REAL, b23 REAL, b24 REAL, b34 REAL
);

-- The rows that another version of their extractor computed. They stay in use until an ingest recomputes them.
-- metadata.sql describes three more queues in this table.
CREATE TABLE cbir_outdated (
    image_id INTEGER NOT NULL REFERENCES cbir_images (id) ON DELETE CASCADE,
    extractor TEXT NOT NULL,
    PRIMARY KEY (image_id, extractor)
) WITHOUT ROWID;

CREATE TABLE cbir_codebook (
    code INTEGER PRIMARY KEY,
    codeword BLOB NOT NULL      -- a histogram of 256, 512 or 1024 little-endian 32-bit floats
);

CREATE TABLE cbir_failures (
    path TEXT PRIMARY KEY,
    size INTEGER,
    mtime_ns INTEGER,
    kind TEXT NOT NULL,         -- "unreadable", "refused", "unsupported", "crashed" or "hung"
    error TEXT NOT NULL,
    image_type TEXT,            -- of an unsupported file, such as "HEIC"
    decoders TEXT,              -- the installed decoders; the file is retried when they change
    inode INTEGER,
    ctime_ns INTEGER
) WITHOUT ROWID;

-- Distinguishes a directory that held photos from another that now has its path, such as an empty mount point.
CREATE TABLE cbir_folders (
    path_hash INTEGER PRIMARY KEY,  -- A hash, so that a directory's name is not retained after its photos are deleted.
    identity TEXT NOT NULL          -- its file system and inode, or "" if photos from several directories had this path
);

-- The directories that were given to ingest, and the exclusions that apply below them.
CREATE TABLE cbir_directories (
    path TEXT PRIMARY KEY,                  -- encoded as cbir_images.path is
    exclusions TEXT NOT NULL DEFAULT '[]',  -- a JSON array of objects with "glob", "is_literal" and "anchors"
    is_ingested INTEGER NOT NULL DEFAULT 1, -- 0 if only paths below it were given, and one of those was excluded
    signature TEXT                          -- "INODE:BIRTH_TIME_NS"; a rescan walks the directory only if it matches
) WITHOUT ROWID;

-- Hashes of the paths and inodes that remove took out, which a rescan skips.
CREATE TABLE cbir_removals (
    digest INTEGER PRIMARY KEY
);

-- The symbolic links to files that ingest found. Their targets are resolved when needed, and are never spare.
CREATE TABLE cbir_symlinks (
    path TEXT PRIMARY KEY
) WITHOUT ROWID;

-- The user's decisions in the review of duplicates. An image with a row here is never spare.
CREATE TABLE cbir_choices (
    image_id INTEGER PRIMARY KEY REFERENCES cbir_images (id) ON DELETE CASCADE,
    choice TEXT NOT NULL        -- "keeper" makes it the keeper of its group; "keep" only retains it
);

-- A row is committed before its file is moved, so a file in the trash always has one.
CREATE TABLE cbir_trash (
    image_id INTEGER PRIMARY KEY REFERENCES cbir_images (id) ON DELETE CASCADE,
    directory TEXT NOT NULL,        -- contains .sqlcbir-trash; encoded as cbir_images.path is
    batch TEXT NOT NULL,            -- the subdirectory of .sqlcbir-trash that one run of --trash created
    relative_path TEXT NOT NULL,    -- of the file below that subdirectory, and of its original below directory
    keeper_id INTEGER NOT NULL,     -- the image beside which it was spare
    keeper_path TEXT NOT NULL,
    keeper_selection TEXT,          -- "among" or "prefer", if the user selected the keeper
    trashed_at TEXT NOT NULL,       -- "YYYY-MM-DD HH:MM:SS" in UTC
    state TEXT NOT NULL             -- "trashed", or the operation in progress: "moving", "restoring" or "deleting"
);
CREATE INDEX cbir_trash_by_keeper ON cbir_trash (keeper_id);

-- What duplicates found by comparing two contents. Derived: its results are the same without these rows.
CREATE TABLE cbir_comparisons (
    first_hash BLOB NOT NULL,       -- as in cbir_images.hash
    second_hash BLOB NOT NULL,
    kind TEXT NOT NULL,             -- what was compared, such as "files" or "thumbnails"
    version BLOB NOT NULL,          -- a digest of the rules, and of any other input
    result TEXT NOT NULL,           -- JSON, whose structure depends on the version
    PRIMARY KEY (first_hash, second_hash, kind)
) WITHOUT ROWID;
CREATE INDEX cbir_comparisons_by_second_hash ON cbir_comparisons (second_hash);

-- The columns that cbir_images also has mean the same. A new video takes the id of its first frame, so no photo has it.
CREATE TABLE cbir_videos (
    id INTEGER PRIMARY KEY,
    path TEXT NOT NULL UNIQUE,
    duration REAL,                  -- in seconds
    width INTEGER,                  -- in square pixels, upright
    height INTEGER,
    size INTEGER,
    hash BLOB,
    taken_at TEXT,
    still_image_id INTEGER REFERENCES cbir_images (id) ON DELETE SET NULL,  -- the still of a Live Photo
    mtime_ns INTEGER,
    inode INTEGER,
    ctime_ns INTEGER,
    is_link INTEGER,
    sidecar_mtime_ns INTEGER,
    file_status TEXT,               -- a trigger copies it to the frames
    frame_interval REAL,            -- the interval that was requested for its frames, or NULL for the default sampling
    is_complete INTEGER NOT NULL DEFAULT 1  -- 0 if a frame was deleted, which makes the next ingest sample it again
);
CREATE INDEX cbir_videos_by_content ON cbir_videos (size, hash);
CREATE INDEX cbir_videos_by_still ON cbir_videos (still_image_id) WHERE still_image_id IS NOT NULL;

-- Only a row here makes an image a frame. A frame is not a file: its size, hash and mtime_ns in cbir_images are NULL.
CREATE TABLE cbir_frames (
    image_id INTEGER PRIMARY KEY REFERENCES cbir_images (id) ON DELETE CASCADE,
    video_id INTEGER NOT NULL REFERENCES cbir_videos (id) ON DELETE CASCADE,
    seconds REAL NOT NULL           -- from the start of the video
);
CREATE INDEX cbir_frames_by_video ON cbir_frames (video_id, seconds);

CREATE INDEX cbir_metadata_by_position ON cbir_metadata (latitude, longitude) WHERE latitude IS NOT NULL;
CREATE INDEX cbir_metadata_by_rating ON cbir_metadata (rating) WHERE rating IS NOT NULL;
CREATE INDEX cbir_metadata_by_camera ON cbir_metadata (model, make) WHERE model IS NOT NULL;
CREATE INDEX cbir_keywords_by_keyword ON cbir_keywords (keyword);

-- The rowid is the image's id. The text is stored as sqlcbir/store/metadata_index.py tokenizes it.
CREATE VIRTUAL TABLE cbir_metadata_fts USING fts5 (
    path, title, caption, keywords, people, places,
    tokenize = "unicode61 remove_diacritics 2 categories 'L* M* N* So'", columnsize = 0
);

-- The images whose entry in cbir_metadata_fts is missing or stale. Triggers fill it, and each write empties it.
CREATE TABLE cbir_unindexed (
    image_id INTEGER PRIMARY KEY
);

-- A chunk is 4,096 consecutive ids. Every change to them sets a new random stamp, so a cached copy is valid
-- exactly while the stamp is unchanged, for any writer and across rollbacks.
CREATE TABLE cbir_chunks (
    chunk INTEGER PRIMARY KEY,
    stamp INTEGER NOT NULL
);

-- One section of the features of a chunk, concatenated. Derived: search is correct without these rows.
CREATE TABLE cbir_packed (
    chunk INTEGER NOT NULL,
    section TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (chunk, section)
);

-- A stamp that is set by hand, restored from a backup or deleted could repeat an earlier state, so it is regenerated.
CREATE TRIGGER cbir_chunks_restamped AFTER UPDATE ON cbir_chunks BEGIN
    DELETE FROM cbir_packed WHERE chunk IN (old.chunk, new.chunk);
    UPDATE cbir_chunks SET stamp = random()
    WHERE chunk = new.chunk AND NOT (typeof(stamp) = 'integer' AND stamp >> 40 NOT IN (0, -1));
END;

CREATE TRIGGER cbir_chunks_inserted AFTER INSERT ON cbir_chunks BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = new.chunk;
END;

CREATE TRIGGER cbir_chunks_deleted AFTER DELETE ON cbir_chunks BEGIN
    DELETE FROM cbir_packed WHERE chunk = old.chunk;
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = (SELECT min(chunk) FROM cbir_chunks);
END;

-- The upserts below are not INSERT OR REPLACE, which an outer INSERT OR IGNORE would override.
CREATE TRIGGER cbir_images_inserted AFTER INSERT ON cbir_images BEGIN
    INSERT INTO cbir_chunks VALUES (new.id >> 12, random()) ON CONFLICT DO UPDATE SET stamp = random();
END;

CREATE TRIGGER cbir_images_updated AFTER UPDATE OF id, features ON cbir_images BEGIN
    INSERT INTO cbir_chunks VALUES (old.id >> 12, random()), (new.id >> 12, random())
    ON CONFLICT DO UPDATE SET stamp = random();
END;

-- Foreign keys are off in most clients, so a trigger does the cascade.
CREATE TRIGGER cbir_images_deleted AFTER DELETE ON cbir_images BEGIN
    DELETE FROM cbir_clusters WHERE image_id = old.id;
    DELETE FROM cbir_centroids WHERE image_id = old.id;
    DELETE FROM cbir_outdated WHERE image_id = old.id;
    DELETE FROM cbir_frames WHERE image_id = old.id;
    DELETE FROM cbir_choices WHERE image_id = old.id;
    DELETE FROM cbir_trash WHERE image_id = old.id;
    UPDATE cbir_videos SET still_image_id = NULL WHERE still_image_id = old.id;
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = old.id >> 12;
    -- Tools that rebuild a table drop its AUTOINCREMENT, and a deleted id must still not be used again.
    INSERT INTO cbir_meta VALUES ('last_deleted_id', old.id) ON CONFLICT DO UPDATE SET value = max(value, old.id);
END;

-- OR REPLACE removes the row that holds a path without firing the trigger above.
CREATE TRIGGER cbir_images_replacing BEFORE INSERT ON cbir_images BEGIN
    UPDATE cbir_chunks SET stamp = random()
    WHERE chunk = (SELECT id >> 12 FROM cbir_images WHERE path = new.path);
END;

CREATE TRIGGER cbir_images_renaming BEFORE UPDATE OF path ON cbir_images BEGIN
    UPDATE cbir_chunks SET stamp = random()
    WHERE chunk = (SELECT id >> 12 FROM cbir_images WHERE path = new.path AND id != old.id);
END;

CREATE TRIGGER cbir_images_hash_deleted AFTER DELETE ON cbir_images BEGIN
    DELETE FROM cbir_comparisons WHERE first_hash = old.hash OR second_hash = old.hash;
END;

CREATE TRIGGER cbir_images_hash_updated AFTER UPDATE OF hash ON cbir_images WHEN old.hash IS NOT new.hash BEGIN
    DELETE FROM cbir_comparisons WHERE first_hash = old.hash OR second_hash = old.hash;
END;

CREATE TRIGGER cbir_keypoints_inserted AFTER INSERT ON cbir_keypoints BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = new.image_id >> 12;
END;

CREATE TRIGGER cbir_keypoints_updated AFTER UPDATE ON cbir_keypoints BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk IN (old.image_id >> 12, new.image_id >> 12);
END;

CREATE TRIGGER cbir_keypoints_deleted AFTER DELETE ON cbir_keypoints BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = old.image_id >> 12;
END;

CREATE TRIGGER cbir_tiles_inserted AFTER INSERT ON cbir_tiles BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = new.image_id >> 12;
END;

CREATE TRIGGER cbir_tiles_updated AFTER UPDATE ON cbir_tiles BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk IN (old.image_id >> 12, new.image_id >> 12);
END;

CREATE TRIGGER cbir_tiles_deleted AFTER DELETE ON cbir_tiles BEGIN
    UPDATE cbir_chunks SET stamp = random() WHERE chunk = old.image_id >> 12;
END;

CREATE TRIGGER cbir_videos_deleted AFTER DELETE ON cbir_videos BEGIN
    DELETE FROM cbir_frames WHERE video_id = old.id;
END;

-- A frame represents its video in these tables, so the first of the other frames inherits its rows.
CREATE TRIGGER cbir_frames_deleting BEFORE DELETE ON cbir_frames BEGIN
    UPDATE OR IGNORE cbir_trash SET image_id = coalesce((
        SELECT image_id FROM cbir_frames WHERE video_id = old.video_id AND image_id != old.image_id ORDER BY seconds
    ), old.image_id) WHERE image_id = old.image_id;
    UPDATE OR IGNORE cbir_trash SET keeper_id = coalesce((
        SELECT image_id FROM cbir_frames WHERE video_id = old.video_id AND image_id != old.image_id ORDER BY seconds
    ), old.image_id) WHERE keeper_id = old.image_id;
    UPDATE OR IGNORE cbir_choices SET image_id = coalesce((
        SELECT image_id FROM cbir_frames WHERE video_id = old.video_id AND image_id != old.image_id ORDER BY seconds
    ), old.image_id) WHERE image_id = old.image_id;
END;

-- This cannot delete the other frames too, because cbir_images_deleted may be running, and would not fire for them.
CREATE TRIGGER cbir_frames_deleted AFTER DELETE ON cbir_frames BEGIN
    DELETE FROM cbir_images WHERE id = old.image_id;
    UPDATE cbir_videos SET is_complete = 0 WHERE id = old.video_id;
    DELETE FROM cbir_videos
    WHERE id = old.video_id AND NOT EXISTS (SELECT 1 FROM cbir_frames WHERE video_id = old.video_id);
END;

-- A frame's path is its video's, with a media fragment. The id is appended if another image has that name.
CREATE TRIGGER cbir_videos_updated AFTER UPDATE OF path, file_status ON cbir_videos BEGIN
    UPDATE cbir_images SET file_status = new.file_status, path = (
        SELECT frame.path || iif(
            EXISTS (SELECT 1 FROM cbir_images AS other WHERE other.path = frame.path AND other.id != frame.image_id),
            '&id=' || frame.image_id, ''
        )
        FROM (SELECT image_id, new.path || printf('#t=%.12g', seconds) AS path FROM cbir_frames) AS frame
        WHERE frame.image_id = cbir_images.id
    )
    WHERE id IN (SELECT image_id FROM cbir_frames WHERE video_id = new.id);
END;

CREATE TRIGGER cbir_images_queue_inserted AFTER INSERT ON cbir_images BEGIN
    INSERT INTO cbir_unindexed VALUES (new.id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_images_queue_updated AFTER UPDATE OF id, path ON cbir_images BEGIN
    INSERT INTO cbir_unindexed VALUES (old.id), (new.id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_images_queue_deleted AFTER DELETE ON cbir_images BEGIN
    INSERT INTO cbir_unindexed VALUES (old.id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_metadata_queue_inserted AFTER INSERT ON cbir_metadata BEGIN
    INSERT INTO cbir_unindexed VALUES (new.image_id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_metadata_queue_updated AFTER UPDATE ON cbir_metadata BEGIN
    INSERT INTO cbir_unindexed VALUES (old.image_id), (new.image_id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_metadata_queue_deleted AFTER DELETE ON cbir_metadata BEGIN
    INSERT INTO cbir_unindexed VALUES (old.image_id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_keywords_queue_inserted AFTER INSERT ON cbir_keywords BEGIN
    INSERT INTO cbir_unindexed VALUES (new.image_id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_keywords_queue_updated AFTER UPDATE ON cbir_keywords BEGIN
    INSERT INTO cbir_unindexed VALUES (old.image_id), (new.image_id) ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER cbir_keywords_queue_deleted AFTER DELETE ON cbir_keywords BEGIN
    INSERT INTO cbir_unindexed VALUES (old.image_id) ON CONFLICT DO NOTHING;
END;
