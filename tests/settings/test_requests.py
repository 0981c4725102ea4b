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
        *(
            (line, {"gpus": 8})
            for line in ("--gpus=8", "--gpus 8 # it's eight", "--gpus $n", "--gpus {n}", "\u2013gpus 8")
        ),
        ("--gpus a100:{n // 2}", {"gpus": 4, "gpu_type": "a100"}),
        ("{several}", {"gpus": 2, "partition": "x"}),
        ("--gpus all --idle-timeout off", {"idle_timeout": None}),
        ("--nodes 2 --gpus_per_node 4", {"gpus": 8, "nodes": 2, "gpus_per_node": 4}),
        ("--setup $spaced --setup 'echo $n' --setup \"echo $n $HOME\"", {"setup": ("a 'b", "echo $n", "echo 8 $HOME")}),
        ("--extra --exclusive --env A=b#c", {"extra": ("--exclusive",), "env": ("A=b#c",)}),
    ],
)
def test_spellings(line, expected):
    assert request(line, n=8, spaced="a 'b", several="--gpus 2 --queue x") == Request(**expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--time 1:30", "1h30m or 1m30s"),
        ("--mem 64", "with its unit"),
        ("--gpus 0", "1 or more"),
        ("--gpus 99999", "the most that a session supports is 4096"),
        ("--gpus --time 1h", "--gpus needs a value"),
        ("--gpus 2 --gpus 4", "given twice"),
        ("--gpus 2 --cpu-ranks 2", "asks for no GPUs"),
        ("--gpus 2 --nodes 3", "leave some empty"),
        ("--gpus a100:2 --gpu-type v100", "Two GPU types"),
        ("--scheduler slrum", "Did you mean slurm"),
        ("--hosts=-oProxyCommand=x", "host names"),
        ("--name ../x", "letters, digits"),
        ("--setup module load x", "quote a value with spaces"),
        ("--setup 'open", "quote is not closed"),
        ("--profile nope", "no profile nope"),
    ],
)
def test_refusals(line, expected):
    with pytest.raises(HpcSessionError, match=expected):
        request(line)


@given(st.sampled_from(sorted(OPTIONS)), st.text() | st.integers() | st.floats() | st.lists(st.text()) | st.booleans())
def test_any_value_is_accepted_or_clearly_refused(key, value):
    try:
        stored = config.resolve({key: value}, []).request
    except HpcSessionError as error:
        refusal = str(error)
        assert key in refusal or flag(key) in refusal, "the refusal must name the option"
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    saved = '[Profiles.Class]\r\nGPUs-Per_Node = "2"\r\nQueue = "gpu"\r\nIDLE_TIMEOUT = "15M"\r\n'.encode(encoding)
    assert request("--profile CLASS", saved) == Request(
        gpus=2, nodes=1, gpus_per_node=2, partition="gpu", idle_timeout=900
    )


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("[defaults]\npartiton = 'a'", r"file0 \[defaults\]: Unknown key partiton. Did you mean partition"),
        ("[profile.a]", "Did you mean profiles"),
        ("gpus = 2", r"under a \[defaults\]"),
        ("[defaults]\ntime = 1h", "file0 is not valid TOML.*line 2"),
        ("#" * 1_000_001, "over 1 MB"),
        ("[defaults]\nmax_gpus = 2", "more than the configuration allows"),
        ("[defaults]\nmax_time = '1h'", "longer than the 1 h"),
    ],
    ids=lambda value: value[:20],
)
def test_configuration_errors_name_the_file_and_the_key(saved, expected):
    with pytest.raises(HpcSessionError, match=expected):
        request("--gpus 4 --time 2h", saved)


def test_a_file_copied_from_slides_is_read_and_a_valid_one_is_left_alone():
    pasted, valid = "[defaults]\naccount\u00a0= \u201cp1\u201d", '[defaults]\nsetup = "echo \u201ca\u201d"'
    assert config.parse_file(pasted.encode(), "a").defaults == {"account": "p1"}
    assert config.parse_file(valid.encode(), "a").defaults == {"setup": ("echo \u201ca\u201d",)}


def test_a_rehearsal_keeps_the_ranks_and_drops_the_cluster():
    rehearsed = request("--gpus 4 --nodes 2 --queue gpu --setup 'module load x'", "[defaults]\nrehearse = true")
    assert rehearsed == Request(cpu_ranks=4, scheduler="local", rehearse=True)
