-- From format 1 to format 2. The tables, indexes and triggers that format 1 lacks are then made from schema.sql.

ALTER TABLE cbir_images ADD COLUMN ctime_ns INTEGER;
ALTER TABLE cbir_images ADD COLUMN is_link INTEGER;
ALTER TABLE cbir_images ADD COLUMN sidecar_mtime_ns INTEGER;
ALTER TABLE cbir_images ADD COLUMN file_status TEXT;

ALTER TABLE cbir_failures ADD COLUMN inode INTEGER;
ALTER TABLE cbir_failures ADD COLUMN ctime_ns INTEGER;

INSERT INTO cbir_meta SELECT 'last_deleted_id', seq FROM sqlite_sequence WHERE name = 'cbir_images';
