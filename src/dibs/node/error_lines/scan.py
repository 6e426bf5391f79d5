"""Reads the end of a log into the errors that it mentions, each with what came after it."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from dibs.node.error_lines import patterns

TORCHRUN_FAILED = "a process of torchrun failed, and did not say why"

_MESSAGE_LINES = 12  # that are searched for the rest of an exception's message
_LONGEST_MESSAGE = 2000
_MOST_STRAY_LINES = 20  # of other processes, within a traceback


class Wording(Enum):
    EXCEPTION = auto()
    FATAL = auto()  # of a shell, or of native code
    STATED = auto()  # it calls itself an error
    HINT = auto()  # it only has a word such as "cannot"
    RELAYED = auto()  # it passes on another process's failure


@dataclass
class Mention:
    """An error in a log. `went_on` and `lines_after` cover the output up to the next one."""

    text: str
    wording: Wording
    source: str = ""
    is_uncaught: bool = False  # it is an exception that seems to have ended its process
    by_signal: bool = False  # it relays that a signal ended a process, which left no traceback
    went_on: bool = False  # progress was reported after it
    lines_after: int = 0
    exited: tuple[str, ...] = ()  # the sources of the ranks that torchrun saw exit with an error

    @property
    def blames_peer(self) -> bool:
        return bool(patterns.PEER.search(self.text))


@dataclass
class _Traceback:
    is_harmless: bool = False
    is_logged: bool = False
    is_boxed: bool = False
    is_uncaught: bool | None = None  # None until its first frame
    stray_lines: int = 0
    assertion: str = ""  # its last frame's statement, if that is an `assert`


class _Process:
    """What is known of the lines of one source."""

    def __init__(self) -> None:
        self.previous = ""  # its last line that was not blank
        self.traceback: _Traceback | None = None
        self.last_traceback = _Traceback()
        self.exception: Mention | None = None  # its latest
        self.is_chained = False  # the next exception was raised while handling that
        self.in_group = self.group_is_told = False


class Scan:
    def __init__(self, lines: Sequence[str]) -> None:
        self.mentions: list[Mention] = []
        self.last_output = ""  # the last line that is neither an error nor noise
        self.ordinary_lines = 0
        self._lines = [_split(line) for line in lines]
        self._processes: dict[str, _Process] = {}
        self._at = 0
        while self._at < len(self._lines):
            source, line = self._lines[self._at]
            if line.strip():
                process = self._processes.setdefault(source, _Process())
                self._take(process, source, line)
                process.previous = line
            self._at += 1

    def _take(self, process: _Process, source: str, line: str) -> None:
        process.in_group |= "Exception Group Traceback" in line
        if process.in_group and patterns.GROUP_DIVIDER.match(line):
            # Of a group, the first exception stands for all.
            last = process.exception
            process.group_is_told = last is not None and last.wording is not Wording.RELAYED
            process.traceback = _Traceback(is_uncaught=process.last_traceback.is_uncaught)
            return
        if process.in_group and (margin := patterns.GROUP_MARGIN.match(line)):
            if process.group_is_told:
                return
            line = line[margin.end() :]
        elif process.in_group and "Exception Group Traceback" not in line:
            process.in_group = process.group_is_told = False
            process.traceback = None
        if patterns.TRACEBACK.search(line):
            self._begin_traceback(process, source, line)
        elif patterns.CHAIN.match(line.lstrip()):
            process.is_chained = True
        elif not (process.traceback and self._in_traceback(process, source, line)):
            self._take_other(process, source, line)

    def _begin_traceback(self, process: _Process, source: str, line: str) -> None:
        before, chain = process.previous, process.last_traceback
        began = process.traceback = _Traceback(is_boxed=not line.endswith(":"))
        if process.is_chained:
            began.is_harmless, began.is_logged = chain.is_harmless, chain.is_logged
        elif process.in_group and "Exception Group" not in line:
            began.is_uncaught = chain.is_uncaught
        else:
            began.is_harmless = bool(patterns.HARMLESS.search(before))
            began.is_logged = bool(patterns.LOGGED.search(before))
            last = self.mentions[-1] if self.mentions else None
            if (
                last
                and last.wording in (Wording.STATED, Wording.HINT)
                and last.text == before.strip()
            ):
                self.mentions.pop()  # it was only the traceback's heading
        # PyTorch names the rank only in its hook for uncaught exceptions.
        relays = process.exception and process.exception.wording is Wording.RELAYED
        if (
            "[rank" in source
            or before.startswith(patterns.HYDRA_HEADING)
            or (relays and before.startswith(("-- Process", "Original Traceback")))
        ):
            began.is_uncaught = True
        elif relays and line.startswith("Original "):
            began.is_uncaught = chain.is_uncaught

    def _in_traceback(self, process: _Process, source: str, line: str) -> bool:
        """Takes a line of an open traceback. Returns False if it is some other process's."""
        traceback = process.traceback
        assert traceback
        if traceback.is_uncaught is None and patterns.FRAME.search(line):
            traceback.is_uncaught = bool(patterns.OUTERMOST_FRAME.search(line))
        if line.startswith(" ") and (statement := patterns.ASSERTION.search(line)):
            traceback.assertion = statement[1].strip()
        elif patterns.FRAME.search(line):
            traceback.assertion = ""
        if traceback.is_boxed:
            line = line.lstrip()
        if line[:1] in " \t>│╰╭|+":
            return True
        if patterns.EXCEPTION.match(line) and not (line.islower() and _is_chatter(line)):
            self._add_exception(process, source, line, traceback)
            return True
        traceback.stray_lines += 1
        if traceback.stray_lines > _MOST_STRAY_LINES:
            process.traceback = None
        return False

    def _add_exception(
        self, process: _Process, source: str, line: str, traceback: _Traceback
    ) -> None:
        process.traceback, process.last_traceback = None, traceback
        earlier, process.is_chained = process.exception if process.is_chained else None, False
        if traceback.is_harmless:
            return
        text = self._message(source, _once(line), traceback.is_boxed)
        if text.rstrip(":") == "AssertionError" and traceback.assertion:
            text = f"AssertionError: {traceback.assertion}"
        mention = Mention(text, Wording.EXCEPTION, source, bool(traceback.is_uncaught))
        # A script's own `except` has the outermost frame too, but a log's heading gives it away.
        mention.is_uncaught &= not traceback.is_logged or "[rank" in source
        if patterns.RELAYED.match(line):
            mention.wording = Wording.RELAYED
            mention.by_signal = bool(patterns.BY_SIGNAL.search(text))
        if "ChildFailedError" in line:
            self._read_summary(mention)
        if earlier and (mention.wording is Wording.RELAYED or mention.blames_peer):
            earlier.is_uncaught |= mention.is_uncaught
        elif earlier:
            self.mentions = [each for each in self.mentions if each is not earlier]
        self.mentions.append(mention)
        process.exception = mention

    def _message(self, source: str, first: str, is_wrapped: bool) -> str:
        """Returns an exception's line, with the following ones that it makes no sense without."""
        ahead = self._lines[self._at + 1 : self._at + 1 + _MESSAGE_LINES]
        text = first
        for line in (line for its_source, line in ahead if its_source == source):
            goes_on = text.rstrip().endswith(":") or (is_wrapped and text.endswith(" "))
            if len(text) > _LONGEST_MESSAGE or patterns.TRACEBACK.search(line):
                break
            if goes_on and any(char.isalnum() for char in line):
                text = f"{text.rstrip()} {line.lstrip()}"
            elif "NCCL error" in first and (
                patterns.NCCL_DETAIL.match(line) or "Last error" in line
            ):
                text = f"{text.rstrip()} {line}"
            elif not (goes_on or "NCCL error" in first):
                break
        return text.strip()

    def _read_summary(self, mention: Mention) -> None:
        """Skips torchrun's table of failures, and takes what it says of the first."""
        mention.text, rules, is_root = TORCHRUN_FAILED, 0, False
        source = ""
        for at in range(self._at + 1, len(self._lines)):
            line = self._lines[at][1]
            rules += bool(patterns.SUMMARY_RULE.match(line))
            is_root |= line.startswith(patterns.ROOT_CAUSE)
            if rank := patterns.SUMMARY_RANK.match(line):
                source = f"[rank{rank[1]}]"
            elif source and patterns.SUMMARY_EXIT.match(line):
                mention.exited += (source,)
            if is_root and (found := patterns.SUMMARY_SIGNAL.match(line)):
                names = {each.value: each.name for each in signal.Signals}
                name = names.get(int(found[1]), f"signal {found[1]}")
                mention.text, mention.by_signal = (
                    f"a process of torchrun was killed by {name}",
                    True,
                )
            elif is_root and patterns.LONE_EXCEPTION.match(line.lstrip()):
                mention.text = line.strip()
            if not rules and at > self._at + _MESSAGE_LINES:
                return
            if rules == 2:
                self._at = at
                return

    def _take_other(self, process: _Process, source: str, line: str) -> None:
        bar = patterns.BAR.match(line) if "]" in line else None
        if bar or patterns.DRAWN_BAR.search(line):
            self._note_bar()
            line = line[bar.end() :] if bar else ""
        if not line or line.startswith(("dibs: ", "wandb: ", patterns.HYDRA_HEADING)):
            return
        if line.startswith(patterns.HYDRA_ADVICE):
            self._end_hydra_error(process, source)
        elif died := patterns.SHELL_SIGNAL.match(line):
            self.mentions.append(Mention(died[1], Wording.RELAYED, source, by_signal=True))
        elif patterns.LAUNCHER.match(line):
            self.mentions.append(Mention(line, Wording.RELAYED, source))
        elif fatal := patterns.FATAL.search(line):
            self.mentions.append(Mention(self._message(source, fatal[0], False), Wording.FATAL))
        elif patterns.SHELL_ERROR.match(line):
            self.mentions.append(Mention(line, Wording.FATAL, source))
        elif patterns.NOISE.match(line):
            return
        elif patterns.LONE_EXCEPTION.match(line) and not self._is_in_message(process, line):
            # A syntax error has no heading, nor has the second of two tracebacks that mingle.
            lone = _Traceback(is_uncaught=process.previous.startswith(" ") or None)
            self._add_exception(process, source, line, lone)
        else:
            self._take_output(source, line)

    def _is_in_message(self, process: _Process, line: str) -> bool:
        """Whether a line is part of the message of an exception that has just been taken."""
        return process.exception is not None and line.strip() in process.exception.text[1:]

    def _take_output(self, source: str, line: str) -> None:
        last = self.mentions[-1] if self.mentions else None
        # What closely follows a fatal error is the rest of its message, or a script's own comment.
        is_aftermath = last and not last.went_on and last.lines_after < _MESSAGE_LINES
        is_fatal = last and (last.is_uncaught or last.wording is Wording.RELAYED)
        if patterns.STATED_ERROR.search(line) and not patterns.NO_TROUBLE.search(line):
            wording = Wording.STATED
        elif patterns.TROUBLE.search(line) and not patterns.NO_TROUBLE.search(line):
            wording = Wording.HINT
        else:
            wording = None
        if patterns.PROGRESS.search(line) and wording is not Wording.STATED:
            self._note_progress()
        if wording and not (is_fatal and is_aftermath and last and not last.went_on):
            self.mentions.append(Mention(line.strip(), wording, source))
        elif last:
            last.lines_after += 1
        self.last_output = line.strip()
        self.ordinary_lines += 1

    def _note_bar(self) -> None:
        """Notes a progress bar. One is drawn a last time as a process dies, after its traceback."""
        if self.mentions and self.mentions[-1].is_uncaught:
            self.mentions[-1].lines_after += 1
        else:
            self._note_progress()

    def _note_progress(self) -> None:
        if self.mentions:
            self.mentions[-1].went_on = True

    def _end_hydra_error(self, process: _Process, source: str) -> None:
        """Takes the paragraph above Hydra's advice for the error, unless it is a traceback."""
        paragraph: list[str] = []
        for _, line in reversed(self._lines[max(0, self._at - _MESSAGE_LINES) : self._at]):
            if line.startswith(patterns.HYDRA_HEADING) or patterns.PROGRESS.search(line):
                break
            if (
                process.exception
                and line.strip()
                and process.exception.text.startswith(line.strip())
            ):
                process.exception.is_uncaught = True
                return
            if line.strip() and not line.startswith((" ", "\t")):
                paragraph.insert(0, line)
        is_told = process.exception in self.mentions[-1:] and process.last_traceback.is_uncaught
        if paragraph and not is_told:
            self.mentions.append(Mention(" ".join(paragraph), Wording.EXCEPTION, source, True))


def _split(line: str) -> tuple[str, str]:
    """Returns the launcher's label of a line, and the rest."""
    if stamp := patterns.TIMESTAMP.match(line):
        line = line[stamp.end() :]
    if "[rank" in line and (bar := patterns.BAR.match(line)):
        line = line[bar.end() :]
    label = patterns.SOURCE.match(line)
    return (label[0].strip(), line[label.end() :]) if label else ("", line)


def _is_chatter(line: str) -> bool:
    """Whether a line in lower case is another process's, and not such as `socket.timeout`."""
    return "." not in line.partition(":")[0]


def _once(line: str) -> str:
    """Returns one copy of an exception's line that several processes wrote at once."""
    if not (repeated := patterns.REPEATED.match(line)):
        return line
    message = line[repeated.end() :]
    period = (message + message).find(message, 1)
    return f"{repeated[1]}: {message[:period] if period > 0 else message}"
