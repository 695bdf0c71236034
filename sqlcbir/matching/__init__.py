"""Compares two images: whether they match, how, and which file is better. It has no access to the database.

The inputs are `image_handles.ImageHandle` objects, which decode on demand. No result holds pixels.

    verification.classify_pair        -> MatchResult: a copy, an edit or a shot, and where the images overlap
    verification.compare_full_frames  -> FullFrameComparison: how two uncropped images differ, by previews, then files
    verification.compare_files        -> FullFrameComparison of the files, with a QualityComparison if they are copies
    edit_detection.is_edit            -> bool, from stored data alone

To select the pairs that are worth comparing, use `fingerprint.compare_fingerprints`, the index in `keypoints`, and
`full_frame_match.compare_previews`.
"""
