"""What a terminal shows for some output, and a script that asks the dashboard the same."""

SCREENS = {
    "10%\r50%\r100%\n": ["100%", ""],
    "a long line\rshort": ["shortg line"],
    "a long line\r\x1b[Kshort": ["short"],
    "one\r\ntwo\b\bo!\tx": ["one", "to!     x"],
    "outer 0\ninner 0\x1b[A\router 1\n\rinner 9": ["outer 1", "inner 9"],
    "a\nb\nc\x1b[2F\x1b[Jz\x1b[?25l": ["z"],
    "abc\x1b[2K\x1b[5Gd": ["    d"],
    "\x1b[38;5;196mred \x1b[38;2;1;2;3m█😀\x1b(B\x1b[m\x07": ["red █😀"],
    "\x1b]0;a title\x07shown\x1b[99999999B\x1b[99999999A!": ["shown!"],
    "\x1b]never closed\nnext": ["never closed", "next"],
}

SCREEN_OF = """async (chunks) => {
    const main = document.querySelector("script").src;
    const { Terminal, runsOf } = await import(new URL("parts/terminal.js", main));
    const terminal = new Terminal();
    chunks.forEach((chunk) => terminal.write(chunk));
    return terminal.lines.map((line) => runsOf(line).map((run) => run.text).join(""));
}"""
