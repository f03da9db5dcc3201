from dataclasses import fields, replace
from pathlib import Path

from msgspec import json

from jetray.workers import Login, Settings
from jetray.workers.pools.saved_settings import SavedSettings


def test_every_setting_is_saved_and_comes_back_the_same():
    login = Login(token="sesame", tlsca=Path("ca.pem"))
    settings = Settings(stream="S", group="G", servers="a,b", login=login, batch=4, idle_s=1)
    saved = json.decode(json.encode(SavedSettings.of(settings)), type=SavedSettings)
    assert saved.load() == replace(settings, login=Login(token="sesame", tlsca="ca.pem"))
    assert set(saved.__struct_fields__) == {each.name for each in fields(Settings)}
    assert saved.login.__struct_fields__ == Login.__struct_fields__
