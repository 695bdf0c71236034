"""Fills in the place names of the images that were stored before the extra `places` was installed."""

import json

from sqlcbir.ingest.context import IngestContext
from sqlcbir.metadata.places import fill_places, is_geocoder_installed
from sqlcbir.metadata.record import PhotoMetadata
from sqlcbir.store.database import MIN_ROW_ID
from sqlcbir.store.queries import load_query


def backfill_places(context: IngestContext) -> None:
    """Empty the queue "places" if the geocoder is installed. It needs only the stored rows."""
    database = context.database
    if not is_geocoder_installed():
        return
    for rows in database.iter_pages(load_query("metadata", "select_queued_positions"), MIN_ROW_ID):
        context.progress("Places", 0, None)
        results = {
            image_id: fill_places(
                PhotoMetadata(
                    latitude=latitude,
                    longitude=longitude,
                    city=city,
                    state=state,
                    country=country,
                    keywords=tuple(json.loads(keywords)),
                )
            )
            for image_id, latitude, longitude, city, state, country, keywords in rows
        }
        with database.transaction():
            for image_id, metadata in results.items():
                database.execute(
                    load_query("metadata", "set_place_names"),
                    (metadata.city, metadata.state, metadata.country, image_id, metadata.latitude),
                )
                database.execute_many(
                    load_query("metadata", "mark_keyword_private"),
                    [(image_id, keyword) for keyword in metadata.private_keywords],
                )
                database.execute(load_query("extractors", "clear_outdated"), (image_id, "places"))
