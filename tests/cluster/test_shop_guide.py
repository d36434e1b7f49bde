"""The commands of docs/shop.md work as written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.kafka_helpers import create_topic
from tests.support.paths import PROJECT_ROOT
from tests.support.site_records import build_segment_event

GUIDE = (PROJECT_ROOT / "docs/shop.md").read_text()
STOP_WORKER = "trap 'kill $(jobs -p); wait' EXIT\n"


def test_guide_leads_from_the_topic_to_a_list(cluster, tmp_path):
    cluster.topic = "shop.events"
    create_topic(cluster.connection["kafka"], cluster.topic)
    example = json.loads(re.search(r"```json\n(.*?)```", GUIDE, re.DOTALL)[1])
    cluster.send(
        [
            build_segment_event("Product Viewed", "ann", "tent"),
            build_segment_event("Order Completed", "ann", "stove", "lamp"),
            build_segment_event("Product Viewed", "bob", "tent"),
            build_segment_event("Product Added", "bob", "stove"),
            {"type": "page", "anonymousId": "c-17"},
            example,
        ],
        key=None,
    )
    environment = os.environ | {
        f"STREAMER_{name.upper()}": value for name, value in cluster.connection.items()
    }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    script = STOP_WORKER + "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL))
    result = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "6 events, 1 ignored, 0 rejected" in result.stdout
    visitor_list, account_list = re.findall(
        r"rank +item +score\n +1 +stove .*\n +2 +lamp .*", result.stdout
    )
    assert visitor_list == account_list
    assert re.search(r"rejected +0\nignored +1\n", result.stdout)
