import json
import subprocess
import sys

import pytest
from datasette import __version__

from datasette_sqlcbir.settings import read_settings
from sqlcbir.errors import OptionError


def build_plugin_config(settings):
    return {"plugins": {"sqlcbir": settings}}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        *(({"originals": value}, "list of directories") for value in (3, [""], {"a": 1})),
        ({"warm_up": "soon"}, "true or false"),
        ({"trusted_schema": "flase"}, "true, false or sqlcbir"),
        ({"subject": ["a"]}, "true, false or a directory"),
        ({"warmup": True}, "no setting 'warmup'"),
        (["warm_up"], "Expected settings"),
    ],
)
def test_invalid_setting_is_rejected(open_site, settings, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        open_site(metadata=build_plugin_config(settings))


def test_datasette_cli_reports_invalid_setting_in_one_line(database, tmp_path):
    (tmp_path / "site.json").write_text(json.dumps(build_plugin_config({"warmup": True})))
    flag = "-c" if __version__ >= "1" else "-m"
    command = [sys.executable, "-m", "datasette", database, flag, tmp_path / "site.json", "--get", "/"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("Error: The sqlcbir plugin has no setting 'warmup'")


def test_boolean_settings_accept_strings(open_site, connection):
    assert open_site(metadata=build_plugin_config(True)).get().status_code == 200
    connection.execute("CREATE VIEW scores AS SELECT cbir_sim(features, features) FROM cbir_images")
    site = open_site(metadata=build_plugin_config({"trusted_schema": "false", "originals": "False", "subject": "no"}))
    settings = read_settings(site.datasette)
    assert (settings.originals, settings.models.allowed) == (False, {"subject": False})
    assert site.get("/photos.json", sql="SELECT * FROM scores").status_code == 400
