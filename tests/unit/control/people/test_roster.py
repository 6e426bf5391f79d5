"""A list of people, as spreadsheets save it and as people type it."""

import pytest
from msgspec import UNSET

from dibs.configs import decode_text
from dibs.control.people.roster import read_roster
from dibs.model.errors import Invalid

EXPECTED = [
    ("ada", "lead", "vision", [("gpu_hours", 1200.5, "month")]),
    ("zoë", UNSET, "speech", []),
]


def read(text):
    roster = read_roster(text, "lab.csv")
    roster.problems.refuse_any()
    return [(p.name, p.level, p.team, [b[:3] for b in p.budgets]) for p in roster.people]


@pytest.mark.parametrize(
    "saved",
    [
        "name,role,team,gpu_hours\nada,lead,vision,1200.5\nzoë,,speech,\n".encode(),
        'Name,Role,Team,GPU hours\r\nada,Lead,vision,"1,200.50"\r\nzoë,,speech'.encode("utf-8-sig"),
        "sep=;\nName;Role;Team;GPU-hours\nada;lead;vision;1.200,5\nzoë;;speech;\n;;;\n".encode(),
        "name\trole\tteam\tgpu_hours\r\nada\tlead\tvision\t1200.5\r\nzoë\t\tspeech".encode(
            "utf-16"
        ),
        '"name","role","team","gpu_hours"\n"ada","lead","vision",1200.5\n"zoë",,"speech",'.encode(),
        "name, role,team,gpu hours\rada\xa0, lead, vision, 1200.5 h\rzoe\u0308, -, speech".encode(),
        (
            "The lab,,,,,,\n,,,,,,\n,Name,Username,Location,Team,Role,Monthly GPU hours\n"
            ',"Lovelace, Ada",ada,"Room 1\nNorth",vision,lead,1200.5\n,Zoë B,zoë,,speech,,\n'
            ",Total,,,,,1200.5\n"
        ).encode(),
        (
            "name,role,team,gpu_hours\nada,lead,vision,1200.5\nname,role,team,gpu_hours\n"
            "ada,lead,vision,1200.5\nzoë,,speech,\nTotal,,,1200.5\n"
        ).encode(),
    ],
)
def test_every_way_of_saving_gives_the_same_people(saved):
    assert read(decode_text(saved, "lab.csv")) == EXPECTED


def test_a_budgets_period_is_in_its_heading_or_its_own_column():
    text = 'name,Budget (GPU hours per week),USD,per\nada,10,"$1,500.00",\nbo,none,5,Daily'
    assert [budgets for *_, budgets in read(text)] == [
        [("usd", 1500, "month"), ("gpu_hours", 10, "week")],
        [("usd", 5, "day"), ("gpu_hours", None, "day")],
    ]


def test_what_is_not_read_is_said():
    assert read_roster("name,Email\nada,a@b.c\nTotal,1", "lab.csv").notices == [
        "these columns are not read: 'Email'",
        "skipped 1 row of totals, on line 3",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lab.csv is empty"),
        ("name,team\n", "no people"),
        ("ada,vision\nbo,speech", "line 1: no column is called name"),
        ("name,taem\nada,vision", "column 'taem' is not known; call it team"),
        ("name,budget\nada,5", "column 'budget' has no unit"),
        ("name,team,Team\nada,a,b", "column 'Team' gives the team, as another does"),
        ("name,role\n\nada,boss\nbo,lead\nC D,", "line 3: there is no role 'boss'.* line 5: the"),
        ("name,team\n,vision", "line 2: the user's name is empty"),
        ("name,team\nada,a\nAda,b", "line 3: 'Ada' is on line 2 too"),
        ("name,gpu_hours\nada,1,200", "line 2: it has 3 cells"),
        ("name;gpu_hours\nada;1.200", "line 2: .* could be 1.2 or 1200"),
        ("name,gpu_hours\nada,1.200", "line 2: .* could be 1.2 or 1200"),
        ("name,gpu_hours\nada,-1", "line 2: gpu_hours must be a number"),
        ("name,usd\nada,5 €", "line 2: usd must be a number"),
        ("name,usd,per\nada,5,year", "line 2: per must be one of"),
        ('name,note\nada,"open\nbo,x', "line 2: .* quotation mark left open"),
        ("name\n=cmd()", "line 2: the user's name '=cmd"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(text, cause):
    with pytest.raises(Invalid, match=cause):
        read(text)
