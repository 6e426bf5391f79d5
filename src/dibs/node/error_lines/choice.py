"""Chooses, among the errors at the end of a log, the one that ended the job."""

from dibs.model.backend_messages import AttemptEnded, ErrorLine
from dibs.model.terminal_lines import plain_text, shown_lines
from dibs.model.text import printable
from dibs.node.error_lines.patterns import BARE_FAILURE
from dibs.node.error_lines.scan import TORCHRUN_FAILED, Mention, Scan, Wording
from dibs.node.job_files import JobFiles

READ_BYTES = 512 * 1024

_FEW_LINES, _MOST_LINES = 250, 3000
_LONGEST_LINE_READ = 2000
_LONGEST_ERROR_LINE = 500
# How many ordinary lines may follow an error that is still taken for the cause.
_LINES_AFTER_FATAL, _LINES_AFTER_OTHER = 150, 3
_EXIT_OF_A_TRACEBACK = 1
_EXITS_OF_A_SIGNAL = range(129, 129 + 31)


def read_error_line(files: JobFiles, end: AttemptEnded) -> ErrorLine | None:
    """Returns the line that says why a replica failed, from the last `READ_BYTES` of its log."""
    job_id, attempt, rank = end.ref.job_id, end.ref.number, end.ref.rank
    start = max(0, files.log_size(job_id, attempt, rank) - READ_BYTES)
    raw = files.read_log(job_id, attempt, start, rank, READ_BYTES)
    # A line that was cut could begin with half of a secret, which no message would then hide.
    return error_line_in(raw.partition(b"\n")[2] if start else raw, end.exit_code)


def error_line_in(output: bytes, exit_code: int | None) -> ErrorLine | None:
    """Returns the line of the output that says why. No exit code means that a signal ended it."""
    lines = output.rsplit(b"\n", _MOST_LINES)[-_MOST_LINES:]
    scan = _scan(lines[-_FEW_LINES:])
    # The cause lies further back only behind a launcher's report, or behind pages of noise.
    is_relayed = any(m.wording is Wording.RELAYED or m.blames_peer for m in scan.mentions)
    if len(lines) > _FEW_LINES and (is_relayed or scan.ordinary_lines <= _LINES_AFTER_FATAL):
        scan = _scan(lines)
    by_signal = exit_code is None or exit_code in _EXITS_OF_A_SIGNAL
    cause = _choose(scan.mentions, exit_code, by_signal)
    if cause and not (cause.text == TORCHRUN_FAILED and scan.last_output):
        is_own = cause.wording is not Wording.RELAYED or cause.by_signal
        is_certain = cause.is_uncaught or cause.wording is Wording.FATAL or cause.by_signal
        blames_peer = cause.blames_peer
        return ErrorLine(_short(cause.text), blames_peer, is_own and is_certain and not blames_peer)
    if scan.last_output and not by_signal:
        return ErrorLine(_short(f"exit code {exit_code}, after: {scan.last_output}"))
    return None


def _scan(lines: list[bytes]) -> Scan:
    # With no reach, a progress bar that moves up cannot draw over an error.
    rows = shown_lines([b"\n".join(lines)], reach=0)
    return Scan([plain_text(row[:_LONGEST_LINE_READ]) for row in rows])


def _choose(mentions: list[Mention], exit_code: int | None, by_signal: bool) -> Mention | None:
    """Goes back from the end, past launchers' reports and peers' complaints, to the cause."""
    relay = peer = cause = None
    went_on, lines_after = False, 0
    for mention in reversed(mentions):
        went_on, lines_after = went_on or mention.went_on, lines_after + mention.lines_after
        is_fatal = mention.is_uncaught or mention.wording in (Wording.FATAL, Wording.RELAYED)
        if by_signal and not is_fatal:
            lines_after += 1
            continue
        # Other ranks go on for a while after one has failed.
        is_sure = mention.is_uncaught and (not by_signal or "[rank" in mention.source)
        others_ran = bool(relay or peer) and not cause and is_sure
        if not others_ran and (went_on or lines_after > _patience(mention, exit_code, by_signal)):
            if cause or not (relay or peer):
                break
        elif mention.wording is Wording.RELAYED:
            if cause:
                break
            by_signal |= mention.by_signal
            relay, lines_after = mention if mention.by_signal or not relay else relay, 0
        elif mention.blames_peer:
            peer = mention
        elif cause is None or _comes_first(mention, cause, bool(relay)):
            cause = mention
    if cause:
        return cause
    # NCCL's watchdog aborts its own process. Any other signal is what the peers complain of.
    if relay and relay.by_signal and not ("ABRT" in relay.text or relay.text == "Aborted"):
        return relay
    # So is a rank that exits without a traceback, as `sys.exit` makes it.
    if relay and peer and "[rank" in peer.source:
        spoke = " ".join(mention.source for mention in mentions)
        if any(source not in spoke for source in relay.exited):
            return relay
    return peer or relay


def _patience(mention: Mention, exit_code: int | None, by_signal: bool) -> int:
    """Returns how many ordinary lines may follow the mention, if it is to be the cause."""
    if mention.wording is Wording.RELAYED:
        return _LINES_AFTER_FATAL
    if mention.wording is not Wording.EXCEPTION:
        return _LINES_AFTER_OTHER
    if by_signal or exit_code != _EXIT_OF_A_TRACEBACK:
        return 0
    return _LINES_AFTER_FATAL if mention.is_uncaught else _LINES_AFTER_OTHER


def _comes_first(earlier: Mention, later: Mention, under_launcher: bool) -> bool:
    """Whether the earlier of two errors that follow each other closely is the cause."""
    if later.wording in (Wording.HINT, Wording.STATED) and BARE_FAILURE.search(later.text):
        return True
    if later.wording is Wording.HINT:
        return earlier.wording is not Wording.HINT and earlier.wording is not Wording.EXCEPTION
    if later.wording is Wording.STATED:
        return False
    return earlier.is_uncaught and (under_launcher or earlier.source != later.source)


def _short(text: str) -> str:
    """Returns the text as one printable line. It is cut between words, so no secret is halved."""
    text = " ".join(text.split())
    if len(text) > _LONGEST_ERROR_LINE:
        text = f"{text[:_LONGEST_ERROR_LINE].rpartition(' ')[0]} ...".lstrip()
    return printable(text)
