"""Measures the latency of slider requests to `sqlcbir serve`, and the error count with eight concurrent clients.

python -m benchmarks.server DB
"""

import json
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlencode, urlsplit

CLIENT_COUNT = 8
ROUNDS_PER_CLIENT = 10
QUERY_COUNT = 20
SLIDER_STEPS_PER_QUERY = 10


@contextmanager
def run_server(*arguments, with_token=False):
    """Run `sqlcbir serve` with `arguments` on a free loopback port, and yield the URL of its first gallery.

    The URL keeps its query string, which has the owner's token, only if `with_token` is true.
    """
    command = [sys.executable, "-m", "sqlcbir", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as reader:
        try:
            stderr_text = ""
            while not (address := re.search(r"http://\S+", stderr_text)):
                line = server.stderr.readline()
                if not line:
                    raise RuntimeError(f"The server did not start: {stderr_text}")
                stderr_text += line
            reader.submit(sys.stderr.writelines, server.stderr)  # A full pipe would block the server.
            yield address[0] if with_token else address[0].partition("?")[0]
        finally:
            server.terminate()


class TimingClient:
    """An HTTP client with one keep-alive connection, like a browser's. It counts the failed requests."""

    def __init__(self, gallery_url):
        address = urlsplit(gallery_url)
        self._connection = HTTPConnection(address.netloc, timeout=120)
        self._root = address.path
        self.error_count, self.response_body = 0, b""

    def time_request(self, page, body=None, /, **arguments):
        """Request `page`, by POST if there is a `body`, and return the milliseconds until the response is read."""
        start_time = time.perf_counter()
        path = page if page.startswith("/") else f"{self._root}/{page}"
        try:
            self._connection.request("POST" if body else "GET", f"{path}?{urlencode(arguments)}", body)
            response = self._connection.getresponse()
            self.response_body = response.read()
            self.error_count += response.status != 200
        except OSError, HTTPException:
            self.error_count += 1
            self.close()
        return 1000 * (time.perf_counter() - start_time)

    def close(self):
        self._connection.close()


def measure_server_latency(database_path):
    """Return latencies and the error count for `database_path`. A slider request returns 40 results as HTML."""
    with closing(sqlite3.connect(f"{Path(database_path).absolute().as_uri()}?mode=ro", uri=True)) as connection:
        ids = [image_id for (image_id,) in connection.execute("SELECT id FROM cbir_images")]
        (upload,) = connection.execute("SELECT (SELECT jpeg FROM cbir_thumbnails)").fetchone()

    def simulate_client(seed):
        generator = random.Random(seed)
        with closing(TimingClient(gallery_url)) as client:
            times = []
            for _ in range(ROUNDS_PER_CLIENT):
                image_id = generator.choice(ids)
                client.time_request("", page=generator.randint(1, 5))
                client.time_request(f"thumbnail/{image_id}")
                client.time_request("search.json", upload, id=image_id)
                times += [client.time_request("results", id=image_id, weights=generator.random()) for _ in range(3)]
            return times, client.error_count

    with run_server(database_path) as gallery_url, closing(TimingClient(gallery_url)) as single_client:
        first_search_ms = single_client.time_request("search", id=ids[0])
        slider_times = [
            single_client.time_request("results", id=image_id, weights=step / (SLIDER_STEPS_PER_QUERY - 1))
            for image_id in random.Random(0).choices(ids, k=QUERY_COUNT)
            for step in range(SLIDER_STEPS_PER_QUERY)
        ]
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            times, errors = zip(*executor.map(simulate_client, range(CLIENT_COUNT)), strict=True)
    return {
        "images": len(ids),
        "first_search_ms": round(first_search_ms, 1),
        "slider_median_ms": round(statistics.median(slider_times), 1),
        "slider_p95_ms": round(statistics.quantiles(slider_times, n=20)[-1], 1),
        "clients": CLIENT_COUNT,
        "clients_slider_median_ms": round(
            statistics.median(elapsed for client_times in times for elapsed in client_times), 1
        ),
        "errors": single_client.error_count + sum(errors),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(measure_server_latency(sys.argv[1]), indent=2))
