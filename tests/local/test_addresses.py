"""Tests of HTTP port assignment."""

import socket

import pytest

from ripieno.errors import UserError
from ripieno.local.addresses import PIPELINE_ROLES, assign_addresses
from ripieno.local.processes import find_free_port
from ripieno.pipeline.topology import INTAKE, build_roles
from ripieno.settings import Settings
from ripieno.settings.http import HttpSettings
from ripieno.settings.loading import load_settings


def test_roles_match_topology():
    assert (INTAKE, *(role.name for role in build_roles(Settings()))) == PIPELINE_ROLES


def test_default_ports_are_reserved_before_listening():
    settings = Settings(http=HttpSettings.model_construct(set(), address=f"127.0.0.1:{find_free_port()}"))
    with (
        assign_addresses(settings, PIPELINE_ROLES) as first,
        assign_addresses(settings, PIPELINE_ROLES) as second,
    ):
        addresses = {role_settings.http.address for role_settings in [*first.values(), *second.values()]}
        assert len(addresses) == 2 * len(PIPELINE_ROLES)


@pytest.mark.parametrize(("role_names", "expected_role"), [(PIPELINE_ROLES, "ranker"), (["nodes"], "nodes")])
def test_explicit_address_is_assigned_to_ranker_or_single_role(role_names, expected_role):
    address = f"127.0.0.1:{find_free_port()}"
    with assign_addresses(load_settings(overrides={"http.address": address}), role_names) as settings_by_role:
        assert [
            role for role, role_settings in settings_by_role.items() if role_settings.http.address == address
        ] == [expected_role]


def test_explicit_address_in_use_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = load_settings(overrides={"http.address": f"127.0.0.1:{listener.getsockname()[1]}"})
        with pytest.raises(UserError, match="is in use"), assign_addresses(settings, PIPELINE_ROLES):
            pass
