import argparse
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.agent import config, values
from covey.agent.values import Address
from covey.protocol.errors import UsageError

EXAMPLES = {
    "dir": "/srv/covey",
    "key_file": "/etc/k",
    "cluster": "lab",
    "name": "n1",
    "listen": "[::1]:7000",
    "advertise": "10.0.0.5",
    "metrics": "127.0.0.1:9100",
    "join": "a:1",
    "expect": "3",
    "cpuset": "0-3,8",
    "memory": "1.5G",
    "label": "rack=a",
    "resource": "licence=4",
    "jar": "/opt/x",
    "health_script": "/opt/h",
    "ledger": "etcds://a:1,b:2",
    "etcd_ca": "/ca",
    "etcd_cert": "/cert",
    "etcd_key": "/key",
    "sysroot": "/fake",
}


def gather(*words, environment=None):
    parser = argparse.ArgumentParser()
    config.add_flags(parser)
    return config.gather(parser.parse_args(words), environment or {}, Path(os.devnull))


def from_file(tmp_path, content):
    path = tmp_path / "covey.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather("--config", str(path))


@pytest.mark.parametrize("key", config.OPTIONS)
def test_every_option_means_the_same_as_flag_variable_and_key(key, tmp_path):
    switch = config.OPTIONS[key].metavar is None
    text = "true" if switch else EXAMPLES[key]
    by_flag = gather(f"--{config.dashed(key)}", *([] if switch else [text]))
    assert getattr(config.Config(**by_flag), key) != getattr(config.Config(), key)
    assert gather(environment={f"COVEYD_{key.upper()}": text}) == by_flag
    assert from_file(tmp_path, f'{config.dashed(key)} = "{text}"') == by_flag
    assert from_file(tmp_path, config.render(by_flag)) == by_flag


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    path = tmp_path / "covey.toml"
    path.write_text('name = "file"\ncluster = "file"\nexpect = 5\nclient = true\njoin = ["file:1"]')
    variables = {
        "COVEYD_NAME": "var",
        "COVEYD_CLUSTER": "var",
        "COVEYD_CLIENT": "no",
        "COVEYD_CONFIG": str(path),
    }
    given = gather("--name", "flag", "--join", "flag:2", environment=variables)
    assert given == {"name": "flag", "cluster": "var", "expect": 5, "client": False, "join": (("flag", 2),)}


@pytest.mark.parametrize(
    "content",
    [
        'name = "n1"\nkey_file = "k"\njoin = ["a:1", "b"]\nlabel = ["rack=7"]\ncpuset = "0-1"\n',
        '\ufeffname = "n1"\r\n\r\nkey-file = "k"\r\njoin = "a:1, b"\r\nlabel = "rack = 7"\r\ncpuset = [0, 1]',
        'name = "n1"\rkey-file = "k"\rjoin = "a:1 b:7700"\rcpuset = "1,0"\r[label]\rrack = 7\r',
        '  NAME = " n1 " #\nKey-File = "k"\nJoin = ["a:1", "b", "b"]\nlabel = {rack = 7}\ncpuset = "0, 1"',
    ],
)
def test_files_as_people_write_them(content, tmp_path):
    assert from_file(tmp_path, content) == {
        "name": "n1",
        "key_file": tmp_path / "k",
        "join": (("a", 1), ("b", 7700)),
        "label": (("rack", "7"),),
        "cpuset": (0, 1),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('lisen = ":7700"', "unknown key 'lisen'; the nearest is 'listen'"),
        ("name = node1", "not valid TOML.*line 1"),
        ('key-file = "a"\nkey_file = "b"', "set twice"),
        ("memory = 512", "memory: 512 has no unit"),
        ("expect = 0", "expect: '0' is not a whole number"),
        ('name = ["a", "b"]', "name: expected one text"),
        ('name = "a b"', "is not a name"),
        ('client = "maybe"', "neither true nor false"),
        ('ledger = "http://a"', "etcd://"),
        ('name = "a"'.encode("utf-16"), "save it as UTF-8"),
        ("#" * (config.FILE_BYTES + 1), "over the limit"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        from_file(tmp_path, content)


def test_an_unknown_variable_names_the_nearest():
    with pytest.raises(UsageError, match="COVEYD_KEY_FILE"):
        gather(environment={"COVEYD_KEYFILE": "k"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--expect 1 --join a", "excludes --join"),
        ("--metrics 127.0.0.1:7701", "is the coordinator's"),
        ("--expect 3 --client", "founders are voters"),
        ("--etcd-ca c --ledger etcd://a", "etcds://"),
        ("--label a=1 --label a=2", "both a=1 and a=2"),
    ],
)
def test_contradictions_are_refused(words, message):
    with pytest.raises(UsageError, match=message):
        config.Config(**gather(*words.split())).check()


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("a.b:1", ("a.b", 1)),
        ("a", ("a", 7700)),
        (":9", ("", 9)),
        ("9", ("", 9)),
        ("[::1]:9", ("::1", 9)),
        ("[::1]", ("::1", 7700)),
        ("fe80::1", ("fe80::1", 7700)),
    ],
)
def test_addresses(text, address):
    assert values.listen_address(text) == address
    assert values.listen_address(str(Address(*address))) == address


@pytest.mark.parametrize(
    "text", ["", "a:", "a:0", "a:65534", "a:x", "a b:1", "http://a:1", "1.2.3:4", "a..b"]
)
def test_bad_addresses(text):
    with pytest.raises(UsageError):
        values.listen_address(text)


@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(list(config.OPTIONS)), st.text(':[]-,.=/ 019aG"\\é\n~%\0', max_size=10))
def test_any_value_is_refused_clearly_or_survives_being_written(tmp_path_factory, key, text):
    try:
        given = gather(environment={f"COVEYD_{key.upper()}": text})
        written = config.render(given)
    except UsageError:
        return
    assert from_file(tmp_path_factory.getbasetemp(), written) == given


def test_the_example_file_is_valid():
    example = Path(config.__file__).parent.parent / "deploy" / "examples" / "covey.toml"
    loaded = config.Config(**config.read_file(example))
    loaded.check()
    assert loaded.expect == 3


def test_every_option_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert [key for key in config.OPTIONS if f"`--{config.dashed(key)}" not in page] == []
