import pytest
from typer.main import get_command

import ruleagent
from helpers import TARGET
from ruleagent import InputError
from ruleagent.cli.main import app
from ruleagent.core.settings import CheckOptions, DiscoverOptions, LogOptions, Settings, TrainOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targte": TARGET}, "Did you mean 'target'"),
        ({"max_drop": 2}, "max_drop"),
        ({"model": "svd"}, "no model 'svd'"),
        ({"target": "vs_user(rating) > 0"}, "depends on other pairs"),
        ({"keep": "count() > 1"}, "one row at a time"),
        ({"keep": "rating > 9"}, "4,320 not kept"),
    ],
)
def test_bad_settings(ratings, options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.discover(ratings, **options)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("inspect", LogOptions),
        ("discover", DiscoverOptions),
        ("check", CheckOptions),
        ("train", TrainOptions),
    ],
)
def test_a_command_has_a_flag_for_each_setting_of_its_function(command, options):
    flags = {
        flag.name: flag.help
        for flag in get_command(app).commands[command].params
        if flag.name in Settings.model_fields
    }
    assert flags == {name: Settings.model_fields[name].description for name in options.__annotations__}


def test_every_setting_is_offered_by_some_function():
    assert {*DiscoverOptions.__annotations__, *TrainOptions.__annotations__} == set(Settings.model_fields)
