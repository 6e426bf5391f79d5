"""What the command line and the server leave unloaded, and that it still works when needed."""

import subprocess
import sys
from textwrap import dedent


def printed_by(code):
    run = subprocess.run([sys.executable, "-c", dedent(code)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_a_submission_loads_none_of_clicks_slow_modules_and_click_still_gets_them_on_demand():
    loaded, parsed, cleaned = printed_by("""
        import sys, dibs.cli.main, dibs.cli.jobs.submit, click
        print(sorted({"inspect", "uuid", "gettext", "locale", "httptools"} & sys.modules.keys()))
        print(repr(click.UUID.convert("0" * 32, None, None)))
        print(repr(click.Option(["-x"], help="one\\n    two").help))
    """)
    assert loaded == "[]"
    assert parsed == "UUID('00000000-0000-0000-0000-000000000000')"
    assert cleaned == r"'one\ntwo'"


def test_the_server_leaves_out_what_it_seldom_uses_and_keeps_what_its_api_describes():
    loaded, docs, written = printed_by("""
        import sys
        from dibs.server.lean_imports import importing_leanly
        with importing_leanly():
            import dibs.server.run
        print(sorted({"pdb", "yaml", "html", "statistics", "multiprocessing"} & sys.modules.keys()))
        import sqlalchemy
        from dibs.api.v1.jobs import Cancelled
        from dibs.manifests.queues import as_yaml
        print(sqlalchemy.select.__doc__, sqlalchemy.Table.__doc__, Cancelled.__doc__[:8])
        from dibs.control.services.forecasts import median
        print(median([1, 2, 9]), as_yaml({"name": "01"}), end="")
    """)
    assert (loaded, docs, written) == ("[]", "None None The jobs", '2 name: "01"')


def test_a_function_still_has_the_string_that_was_also_its_docstring():
    assert printed_by("""
        from dibs.server.lean_imports import _forget_docstrings
        def same():
            "word"
            return "word"
        def other():
            "words"
            return "word"
        _forget_docstrings(of_classes=False)
        print(same(), other(), other.__code__.co_consts)
    """) == ["word word (None, 'word')"]
