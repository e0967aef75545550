import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lifestream.service import findings, metrics
from lifestream_storage.errors import InputError
from tests.service.plant import site


def parsed(text):
    return {
        ":".join([sample.name.removeprefix("lifestream_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_a_scrape_follows_the_store_and_the_inbox(plant):
    plant.configure("metrics.port = 0")
    with metrics.serving(plant.config) as url:
        assert url.startswith("http://127.0.0.1:")
        assert parsed(httpx.get(url).text)["rows"] == 0
        plant.fitted().add(site("bad", x=3), site("e", 5))
        found = plant.store.check()
        findings.collect(plant.repository, plant.config)
        plant.drop("waiting.parquet", site("f"))
        values = parsed(httpx.get(url).text)
        plant.inbox.rename(plant.inbox.with_name("gone"))
        broken = parsed(httpx.get(url).text)
    expected = {
        "up": 1,
        "rows": 2400,
        "drifted_rows": 400,
        "verdicts_total:drift": 1,
        "verdicts_total:absorbed": 1,
        "verdicts_total:ok": 0,
        "findings_total:drift": 1,
        "undelivered_findings": 1,
        "perturbation_norm:frobenius": found.together.frobenius,
        "drift_score": found.states["bad"].score,
        "inbox_waiting_files": 1,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    assert 0 < values["inbox_lag_seconds"] < 600
    assert (broken["up"], broken["rows"]) == (0, 2400)


def test_a_port_that_is_taken_is_named(plant):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        plant.configure(f"metrics.port = {(port := taken.getsockname()[1])}")
        with pytest.raises(InputError, match=f"port {port}"), metrics.serving(plant.config):
            pass
