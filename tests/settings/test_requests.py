"""From what people type and save to a request."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request, flag
from hpc_session.settings import config
from hpc_session.settings.options import OPTIONS
from hpc_session.ui import parser
from hpc_session.util.units import parse_ranks
from hpc_session.util.wording import span


def request(line, *files, **variables):
    options = parser.parse(parser.split(f"start {line}", variables), "magic").options
    parsed = [config.parse_file(f if isinstance(f, bytes) else f.encode(), f"file{n}") for n, f in enumerate(files)]
    return config.resolve(options, parsed).request


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *((f"--time {text}", {"time": 5400}) for text in ("90m", "1h30m", "1:30:00", "90", "1.5H", "'1 hour 30 min'")),
        ("--time 1-00:00:00", {"time": 86400}),
        *((f"--mem {text}", {"mem": 65536}) for text in ("64G", "64gb", "64GiB", "65536M")),
        *((line, {"gpus": 8}) for line in ("--gpus=8", "--gpus 8 # it's eight", "--gpus $n", "--gpus {n}")),
        ("--gpus a100:{n // 2}", {"gpus": 4, "gpu_type": "a100"}),
        ("{several}", {"gpus": 2, "partition": "x"}),
        ("--gpus all --idle-timeout off", {"idle_timeout": None}),
        ("--nodes 2 --gpus-per-node 4", {"gpus": 8, "nodes": 2, "gpus_per_node": 4}),
        ("--setup $spaced --setup 'echo $n' --setup \"echo $n $HOME\"", {"setup": ("a 'b", "echo $n", "echo 8 $HOME")}),
        ("--setup -x --constraint -gpu", {"setup": ("-x",), "constraint": "-gpu"}),
        ("--extra --exclusive --env A=b#c", {"extra": ("--exclusive",), "env": ("A=b#c",)}),
    ],
)
def test_spellings(line, expected):
    assert request(line, n=8, spaced="a 'b", several="--gpus 2 --queue x") == Request(**expected)


def refusal(*arguments):
    with pytest.raises(HpcSessionError) as caught:
        request(*arguments)
    return caught.value


@pytest.mark.parametrize(
    ("line", "kind", "named"),
    [
        ("--time 1:30", "usage", ["1h30m", "1m30s"]),
        ("--mem 64", "usage", ["--mem", "64"]),
        ("--gpus 0", "usage", ["--gpus", "1"]),
        ("--gpus 99999", "usage", ["4096"]),
        ("--gpus --time 1h", "usage", ["--gpus"]),
        ("--gpus 2 --gpus 4", "usage", ["--gpus"]),
        ("\u2013gpus 8", "usage", ["\u2013gpus"]),
        ("--gpus_per_node 4", "usage", ["--gpus-per-node"]),
        ("--gpus 2 --cpu-ranks 2", "usage", ["--cpu-ranks", "--device cpu"]),
        ("--gpus 2 --nodes 3", "usage", ["2", "3"]),
        ("--gpus a100:2 --gpu-type v100", "usage", ["a100", "v100"]),
        ("--time 1m --signal USR1@5m", "usage", ["--signal", "--time", "60 s"]),
        ("--scheduler slrum", "usage", ["slurm?"]),
        ("--hosts=-oProxyCommand=x", "usage", ["--hosts"]),
        ("--name ../x", "usage", ["--name"]),
        ("--setup module load x", "usage", ["'load'"]),
        ("--setup 'open", "usage", ["'open"]),
        ("--profile nope", "configuration", ["nope"]),
    ],
)
def test_refusals_name_what_is_wrong(line, kind, named):
    error = refusal(line)
    assert (error.kind, [each for each in named if each not in str(error)]) == (kind, [])


@given(st.sampled_from(sorted(OPTIONS)), st.text() | st.integers() | st.floats() | st.lists(st.text()) | st.booleans())
def test_any_value_is_accepted_or_clearly_refused(key, value):
    try:
        stored = config.resolve({key: value}, []).request
    except HpcSessionError as error:
        assert key in str(error) or flag(key) in str(error), "the refusal must name the option"
    else:
        assert "\\n" not in repr(stored).replace("\\\\", "")
        assert msgspec.json.decode(msgspec.json.encode(stored), type=Request) == stored


@given(st.integers(1, 4096), st.from_regex(r"[a-z][a-z0-9_-]{0,20}", fullmatch=True))
def test_ordinary_values_are_accepted(gpus, word):
    stored = config.resolve({"gpus": gpus, "partition": word, "account": word, "name": word}, []).request
    assert (stored.gpus, stored.partition, stored.account, stored.name) == (gpus, word, word, word)


@given(st.sets(st.integers(0, 50), min_size=1))
def test_labels_can_be_typed_back(ranks):
    assert parse_ranks(span(ranks), 51) == sorted(ranks)


def test_later_files_win_then_the_profile_then_the_flags():
    site = '[defaults]\naccount = "site"\ntime = "1h"\nenv = {A = 1}\n[profiles.class]\nqos = "edu"\ngpus = 2'
    own = '[defaults]\naccount = "own"\nqos = "normal"\nprofile = "class"'
    expected = Request(gpus=2, account="own", qos="edu", time=60, env=("A=1", "B=2"))
    assert request("--time 1 --env B=2", site, own) == expected
    assert request("--cpu-ranks 3", site, own).world_size == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(encoding):
    saved = '[Profiles.Class]\r\nGPUs-Per_Node = "2"\r\nQueue = "gpu"\r\nIDLE_TIMEOUT = "15M"\r\n'.encode(encoding)
    assert request("--profile CLASS", saved) == Request(
        gpus=2, nodes=1, gpus_per_node=2, partition="gpu", idle_timeout=900
    )


@pytest.mark.parametrize(
    ("saved", "kind", "named"),
    [
        ("[defaults]\npartiton = 'a'", "configuration", ["file0 [defaults]", "partiton", "partition"]),
        ("[profile.a]", "configuration", ["file0", "profiles?"]),
        ("gpus = 2", "configuration", ["file0", "gpus", "[defaults]"]),
        ("[defaults]\ntime = 1h", "configuration", ["file0", "line 2"]),
        ("[defaults]\naccount\u00a0= \u201cp1\u201d", "configuration", ["file0", "line 2"]),
        ("[defaults]".encode("utf-16"), "configuration", ["file0", "UTF-8"]),
        ("#" * 1_000_001, "configuration", ["file0", "1 MB"]),
        ("[defaults]\nmax_gpus = 2", "limit", ["--gpus 2"]),
        ("[defaults]\nmax_time = '1h'", "limit", ["--time", "1 h"]),
    ],
    ids=["key", "table", "no table", "syntax", "from slides", "encoding", "size", "max_gpus", "max_time"],
)
def test_configuration_errors_name_the_file_and_the_key(saved, kind, named):
    error = refusal("--gpus 4 --time 2h", saved)
    assert (error.kind, [each for each in named if each not in str(error)]) == (kind, [])


def test_curly_quotes_inside_a_value_are_kept():
    assert request("", '[defaults]\nsetup = "echo \u201ca\u201d"').setup == ("echo \u201ca\u201d",)


def test_a_rehearsal_keeps_the_ranks_and_drops_the_cluster():
    rehearsed = request("--gpus 4 --nodes 2 --queue gpu --setup 'module load x'", "[defaults]\nrehearse = true")
    assert rehearsed == Request(cpu_ranks=4, scheduler="local", rehearse=True)
