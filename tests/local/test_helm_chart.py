"""Tests that the Helm chart renders arguments and settings that `ripieno run` accepts."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from ripieno.local.addresses import PIPELINE_ROLES
from ripieno.settings.loading import load_settings

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("helm"), reason="Requires helm on PATH.")]

CHART_DIRECTORY = Path(__file__).parents[2] / "examples" / "helm" / "ripieno"
VALUES = {
    "image": {"repository": "ripieno"},
    "brokers": "kafka-1:9092,kafka-2:9092",
    "secret": "shop",
    "config": '[model]\nnodes = 4\n[rules]\nexclude_categories = ["Gift cards"]\n',
}


def render_chart(values):
    command = ["helm", "template", "shop", CHART_DIRECTORY, "--values", "-"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def test_pod_settings_load_and_service_selects_only_servers(tmp_path, monkeypatch):
    manifests = list(yaml.safe_load_all(render_chart(VALUES).stdout))
    by_kind = {manifest["kind"]: manifest for manifest in manifests}
    pods = [manifest["spec"]["template"] for manifest in manifests if manifest["kind"] == "Deployment"]
    containers = {
        pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"]["containers"][0] for pod in pods
    }
    assert containers.keys() == {*PIPELINE_ROLES, "server"}
    (config := tmp_path / "ripieno.toml").write_text(by_kind["ConfigMap"]["data"][config.name])
    monkeypatch.setenv("RIPIENO_HTTP_TOKEN", "from-the-secret")
    for role, container in containers.items():
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable["value"])
        settings = load_settings(config=config)
        assert (settings.app, settings.brokers, settings.model.nodes) == ("shop", VALUES["brokers"], 4)
        assert container["args"] == ["run", role]
        assert container["ports"][0]["containerPort"] == settings.http.port
        assert ("readinessProbe" in container) == (role == "server")
    selector = by_kind["Service"]["spec"]["selector"].items()
    (selected,) = (pod for pod in pods if selector <= pod["metadata"]["labels"].items())
    assert selected["spec"]["containers"][0]["name"] == "server"


@pytest.mark.parametrize("missing", ["image", "brokers", "secret"])
def test_missing_value_is_reported(missing):
    result = render_chart({key: value for key, value in VALUES.items() if key != missing})
    assert f"Set {missing}" in result.stderr
