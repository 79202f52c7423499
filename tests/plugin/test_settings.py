"""Only the operator's settings reach the plugin."""

import pytest

from app.contract.policy import Policy
from slackwater_vllm.settings import SALT_PREFIX, PluginSettings, SettingsVerifier

KEY, NOW = "the operator's key", 1.8e9
EXTREME = Policy(1000, 1 / 3, 1e-7 / 3, None, 10**15, 10**15, 0.1, 1_000_000).plugin_settings


@pytest.mark.parametrize("settings", [PluginSettings(), PluginSettings(slowdown=None), EXTREME])
def test_settings_fit_in_a_salt_that_vllm_takes(settings):
    salt = settings.to_salt(KEY, NOW)
    assert len(salt) <= 128 and not set(salt) & set("@/\\\0")
    assert SettingsVerifier(KEY).read(salt, NOW + 1) == settings


@pytest.mark.parametrize(("plugin_key", "signing_key"), [(KEY, "another"), (KEY, ""), ("", "")])
def test_settings_need_the_plugin_s_key(plugin_key, signing_key):
    assert (
        SettingsVerifier(plugin_key).read(PluginSettings().to_salt(signing_key, NOW), NOW) is None
    )


def test_no_character_of_a_salt_can_be_changed():
    salt = PluginSettings().to_salt(KEY, NOW)
    # The last two are padding, and bits that stand for nothing.
    for at in range(len(salt) - 2):
        changed = salt[:at] + ("A" if salt[at] != "A" else "B") + salt[at + 1 :]
        assert SettingsVerifier(KEY).read(changed, NOW) is None


@pytest.mark.parametrize("rest", ["", "8,9.0,0,0", "=", "A" * 91, "é", "\ud800"], ids=ascii)
def test_a_malformed_salt_is_ignored(rest):
    assert SettingsVerifier(KEY).read(SALT_PREFIX + rest, NOW) is None


def test_an_overheard_salt_cannot_bring_older_settings_back():
    loose, verifier = PluginSettings(slowdown=9).to_salt(KEY, NOW), SettingsVerifier(KEY)
    assert verifier.read(PluginSettings().to_salt(KEY, NOW + 1), NOW + 1)
    assert verifier.read(loose, NOW + 2) is None
    assert SettingsVerifier(KEY).read(loose, NOW + 3600) is None


@pytest.mark.parametrize(
    ("contract", "protected"),
    [
        ({"slowdown": 1.5, "batch_priority": 10, "slice_tokens": 64}, True),
        ({"slowdown": 1.1}, False),
        ({"slowdown": None, "tpot_seconds": 0.05}, False),
        ({"batch_priority": 7}, False),
    ],
)
def test_the_defaults_stand_in_only_for_a_contract_that_is_no_stricter(contract, protected):
    assert PluginSettings().protects_like(PluginSettings(**contract)) == protected
