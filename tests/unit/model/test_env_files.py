"""Files of variables are read as a shell reads them, or refused by line."""

import random
import subprocess

import pytest

from dibs import configs
from dibs.home import Home
from dibs.model.env_files import read_variables
from dibs.model.errors import Invalid
from dibs.server.options import load_options

KNOWN = {"HOME": "/home/ada", "SET": "a b", "EMPTY": ""}


def read(text):
    return read_variables(text, KNOWN, "config.env")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("export V='lora'", "lora"),
        ('export V=8e-7 #@param {type:"number"}', "8e-7"),
        ('V="bf16"\t\t# it\'s $(not) `run`', "bf16"),
        ("V=all # or 'mmdit', $(x)", "all"),
        ("V= # nothing", ""),
        ("V=#fff", "#fff"),
        ('V="${SET}-x"', "a b-x"),
        ("V=--a\nV+=--b\nV+=c", "--a --bc"),
        ('V="${V} --more"', " --more"),
        ("V=src${V:+:$V}", "src"),
        ("V=${UNSET:-$HOME/x}${EMPTY-no}${EMPTY:-yes}", "/home/ada/xyes"),
        ("V=~/a:~/b~", "/home/ada/a:/home/ada/b~"),
        (r'V="\$(x) \` \" a\nb $"', r'$(x) ` " a\nb $'),
        ("V='$(x) \\'", "$(x) \\"),
        ("V=--name='a b'\"$HOME\";", "--name=a b/home/ada"),
        ('V="--a \\\n--b\n--c"', "--a --b\n--c"),
        ("V = a photo of a cat  ", "a photo of a cat"),
        ("V=--a --b=1", "--a --b=1"),
        ("\ufeff  V=out/{lr}\r\nexport V\r\n", "out/{lr}"),
    ],
)
def test_a_line_is_read(line, value):
    assert read(line) == {"V": value}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("OUT=/data/$(whoami)/run", "the value of OUT needs a shell"),
        ('OUT="/data/`whoami`"', "needs a shell"),
        ("OUT='/data/'$(whoami)", "needs a shell"),
        ("STEPS=$((1000 / 10))", "needs a shell"),
        ("OUT=${SET:-$(pwd)}", "needs a shell"),
        ("source other.env", "not NAME=value"),
        ("unset SET", "not NAME=value"),
        ('if [ "$A" = b ]; then', "not NAME=value"),
        ("OUT: /data", "not NAME=value"),
        ("MY-NAME=1", "not NAME=value"),
        ("OUT", "not NAME=value"),
        ("export OUT", "has no value"),
        ("OUT=/data/$USR/run", "uses $USR, which is not set"),
        ("OUT=run-$RANDOM", "uses $RANDOM"),
        ("PASSWORD=a$hunter2", "uses a variable, which"),
        ("OUT=${SET%/*}", "only a shell could read"),
        ("OUT=${SET:?missing}", "only a shell could read"),
        ("OUT=run-$$", "only a shell could read"),
        ("OUT=$'a\\tb'", "$ before a quote"),
        ("OUT=${SET:-x", "not closed"),
        ("export A=1 B=2", "another assignment"),
        ("A=1; B=2", "a ; outside quotes"),
        ("A=1 && B=2", "a & outside quotes"),
        ("ARGS=(--a --b)", "a ( outside quotes"),
        ('A="hunter2\nB=1', "never closed"),
        ("A=it's\nB=that's", "not closed on its line"),
        ('A=a "red" cat', "space outside its quotes"),
        ('A={"a":1}', "would lose its quotes"),
        ("A=\u201cx\u201d", "curly quote"),
        ("A=8e-7\u00a0# careful", "unusual space"),
        ("A=C:\\data", "backslash"),
        ("A=~bob/x", "home folder"),
        ("A=" + "${X:-" * 99, "only a shell could read"),
    ],
)
def test_a_line_that_would_be_skipped_or_misread_is_refused_by_its_number(line, cause):
    with pytest.raises(Invalid) as refusal:
        read(f"# first\nGOOD='two\nlines'\n\n{line}\n")
    assert str(refusal.value).startswith("config.env, line 5: ")
    assert cause in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_variables_that_double_each_other_are_refused():
    with pytest.raises(Invalid, match="1 MiB"):
        read("A=x\n" + "A=$A$A\n" * 60)


def test_whatever_is_read_is_what_bash_reads():
    pieces = [*"ab/:'\"\\$~#{}=-", "$SET", "${SET}", "${EMPTY:-", "${SET:+", "${NO-", "' '", '" "']
    chance, values = random.Random(0), {}
    for _ in range(5000):
        line = "V=" + "".join(chance.choices(pieces, k=chance.randint(1, 7)))
        try:
            value = read(line)["V"]
        except Invalid:
            continue
        # After a backslash, a space may be outside quotes, and a shell would run what follows it.
        if not (" " in line and "\\" in line):
            values[line] = value
    script = "".join(f"unset V\n{line}\nprintf '%s\\0' \"$V\"\n" for line in values)
    ran = subprocess.run(["/bin/bash"], input=script, env=KNOWN, capture_output=True, text=True)
    assert len(values) > 500
    assert dict(zip(values, ran.stdout.split("\0")[:-1], strict=True)) == values


def test_a_refusal_names_the_file_that_has_the_line(tmp_path):
    (tmp_path / "config.env").write_text("BASE=/data\n\n\n")
    (tmp_path / "run.env").write_text("OUT=$BASE/run\nWHO=$(whoami)\n")
    with pytest.raises(Invalid, match=r"run\.env, line 2: the value of WHO"):
        configs.take_snapshot(str(tmp_path / "run.env"), "/", {})
    (tmp_path / "cloud.env").write_text("REPLICATE_API_TOKEN=$(cat token)\n")
    with pytest.raises(Invalid, match=r"cloud\.env, line 1: the value of REPLICATE_API_TOKEN"):
        load_options(Home(str(tmp_path)), {})
