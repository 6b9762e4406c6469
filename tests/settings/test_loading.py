"""Loading settings from presets, files, environment variables and overrides."""

import os

import pytest

from ripieno.errors import UserError
from ripieno.settings import Settings
from ripieno.settings.loading import collect_fields, get_env_var_name, load_settings
from ripieno.settings.model import PRESETS

SECRET = "hunter2-hunter2-hunter2"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RIPIENO_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_config(tmp_path):
    def write_file(text, encoding="utf-8"):
        (tmp_path / "shop.toml").write_bytes(text.encode(encoding))
        return tmp_path / "shop.toml"

    return write_file


def test_no_overrides_gives_defaults():
    assert load_settings() == Settings()


def test_source_precedence(write_config, monkeypatch):
    file = write_config("preset = 'user-bagging'\n[model]\nnodes = 5\nseed = 5\nfactors = 5")
    monkeypatch.setenv("RIPIENO_MODEL_SEED", "6")
    monkeypatch.setenv("RIPIENO_MODEL__FACTORS", "6")
    model = load_settings(config=file, overrides={"model.factors": "7"}).model
    assert (model.routing, model.nodes, model.seed, model.factors) == ("user-bagging", 5, 6, 7)
    assert load_settings(config=file, use_environment=False).model.seed == 5
    assert load_settings("isgd", file).preset == "isgd"


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_values_are_applied(preset):
    assert PRESETS[preset].items() <= load_settings(preset).model.model_dump().items()


def test_config_path_is_read_from_environment(write_config, monkeypatch):
    monkeypatch.setenv("RIPIENO_CONFIG", str(write_config("app = 'shop'")))
    assert load_settings().app == "shop"


def test_config_tolerates_bom_crlf_and_key_case(write_config):
    expected = load_settings(
        config=write_config("app = 'shop'\n[model]\nlearning_rate = 0.2\n[events.weights]\n'Café' = 2")
    )
    windows_text = (
        "App = 'shop'\r\n[rules]\r\n[Model]\r\nlearning-rate = '0.2'\r\n[events.weights]\r\n'Café' = 2"
    )
    assert load_settings(config=write_config(windows_text, "utf-8-sig")) == expected


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("app", "007", "007"),
        ("rules.repeats", "yes", True),
        ("rules.seen_days", "none", None),
        ("events.seen_types", "buy, like", {"buy", "like"}),
        ("events.seen_types", '["a,b"]', {"a,b"}),
        ("events.weights", '{"Order Completed": 4}', {"Order Completed": 4}),
        ("events.weights", "{cart.add = 2}", {"cart.add": 2}),
    ],
)
def test_text_is_parsed_as_field_type(key, text, value, monkeypatch):
    from_option = load_settings(overrides={key: text})
    monkeypatch.setenv(get_env_var_name(key), text)
    actual = load_settings()
    assert actual == from_option
    for name in key.split("."):
        actual = getattr(actual, name)
    assert actual == value


def test_table_overrides_keep_key_case_and_merge_with_config(write_config):
    settings = load_settings(
        config=write_config("[events.weights]\nview = 1"), overrides={"events.weights.Add-To.Cart": "3"}
    )
    assert settings.events.weights == {"view": 1, "Add-To.Cart": 3}


def test_env_var_names_are_unique():
    assert len({get_env_var_name(key) for key in collect_fields()}) == len(collect_fields())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nnodse = 3", r"'model.nodse' in .*shop.toml. Did you mean model.nodes\?"),
        ("nodes = 3", r"Did you mean model.nodes\?"),
        ("[model]\napp = 'shop'", r"Did you mean app\?"),
        ("[[inputs]]\ntopik = 'clicks'", r"inputs.0.topik in .*Did you mean topic\?"),
        ("[model]\nnodes = 65", "model.nodes in .*shop.toml: .*64"),
        ("preset = 'best'", "no preset 'best'. Choose from default, isgd"),
        ("\napp = \u201cshop\u201d", "not valid TOML.*line 2.*straight quotes"),
    ],
)
def test_config_error_is_reported(write_config, text, message):
    with pytest.raises(UserError, match=message):
        load_settings(config=write_config(text))


def test_unreadable_config_is_reported(write_config, tmp_path):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_settings(config=write_config("app = 'shop'", "utf-16"))
    with pytest.raises(UserError, match=r"absent\.toml: No such file"):
        load_settings(config=tmp_path / "absent.toml")


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [("BROKER", "BROKERS"), ("MODEL_NODE_COUNT", "MODEL_NODES"), ("HTTP", "HTTP_ADDRESS")],
)
def test_misspelled_env_var_is_rejected(monkeypatch, name, suggestion):
    monkeypatch.setenv(f"RIPIENO_{name}", "3")
    with pytest.raises(UserError, match=f"Did you mean RIPIENO_{suggestion}"):
        load_settings()


def test_unrelated_env_vars_are_ignored(monkeypatch):
    for name in ("VERSION", "KAFKA_PORT", "KAFKA_SERVICE_HOST", "HTTP_PORT_8080_TCP"):
        monkeypatch.setenv(f"RIPIENO_{name}", "tcp://service:1")
    assert load_settings() == Settings()


@pytest.mark.parametrize(
    "text",
    [f"[http]\ntoken = ['{SECRET}']", f"[http]\ntokn = '{SECRET}'", f"[http]\ntoken = {SECRET}"],
)
def test_errors_exclude_secrets(write_config, text):
    with pytest.raises(UserError) as exc_info:
        load_settings(config=write_config(text))
    assert SECRET not in str(exc_info.value)
    assert exc_info.value.__cause__ is None


def test_memberships_file_sets_node_count(tmp_path):
    file = tmp_path / "memberships.jsonl"
    file.write_text('{"user": "1", "memberships": null}\n\n{"user": "2", "memberships": [0.5, 0.2, 0.3]}\n')
    assert load_settings("cluster-bagging", overrides={"model.memberships": file}).model.nodes == 3
    file.write_text("user,cluster\n")
    with pytest.raises(UserError, match="is not a memberships file"):
        load_settings(overrides={"model.memberships": file})
