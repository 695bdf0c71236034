"""Writes metadata and videos for the 40 images of the `library` fixture."""

import os


def write_metadata(connection, rows_by_id):
    """Replace all metadata with `rows_by_id`, which maps an image id to its values by column."""
    connection.execute("DELETE FROM cbir_metadata")
    for image_id, row in rows_by_id.items():
        connection.execute(
            f"INSERT INTO cbir_metadata (image_id, {', '.join(row)}) VALUES ({image_id}{', ?' * len(row)})",
            tuple(row.values()),
        )


def convert_to_video(connection, path, image_ids, still_image_id=None):
    """Turn the images `image_ids` into frames of the video `path`, 2.5 seconds apart."""
    connection.execute(
        "INSERT INTO cbir_videos (id, path, duration, size, mtime_ns, still_image_id) VALUES (?, ?, 60, 1234, 1, ?)",
        (image_ids[0], path, still_image_id),
    )
    for index, image_id in enumerate(image_ids):
        connection.execute("INSERT INTO cbir_frames VALUES (?, ?, ?)", (image_id, image_ids[0], 2.5 * index))
        connection.execute(
            "UPDATE cbir_images SET path = ?, size = NULL, hash = NULL, mtime_ns = NULL WHERE id = ?",
            (f"{path}#t={2.5 * index:g}", image_id),
        )


def write_video_file(path):
    """Write a file with the size and the modification time that `convert_to_video` stores."""
    path.write_bytes(bytes(1234))
    os.utime(path, ns=(1, 1))
