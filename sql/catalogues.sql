-- Statements on the catalogues of other programs. Each returns the directory and the name of every listed file.

-- name: select_lightroom_files
SELECT root.absolutePath || folder.pathFromRoot, file.baseName || '.' || file.extension
FROM AgLibraryFile AS file
JOIN AgLibraryFolder AS folder ON folder.id_local = file.folder
JOIN AgLibraryRootFolder AS root ON root.id_local = folder.rootFolder;

-- name: select_digikam_files
SELECT Albums.relativePath, Images.name FROM Images JOIN Albums ON Albums.id = Images.album;

-- name: select_capture_one_files
SELECT '', ZIMAGEFILENAME FROM ZIMAGE;
