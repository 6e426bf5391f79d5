"""How programs word their errors, and what else they print around them."""

import re

# What launchers put before each line of one of their processes: PyTorch, torchrun --tee, mpirun,
# Ray and vLLM, and srun --label.
SOURCE = re.compile(
    r"(?:\[(?:rank|default|\d+,)\d+\](?:<std\w+>)?: ?|\([^()]{0,60}pid=\d+[^()]{0,60}\) )+"
    r"| {0,3}\d{1,4}: "
)
# What `ts` and its like put before every line.
TIMESTAMP = re.compile(r"\[?(?:\d{4}-\d\d-\d\d[ T]|[A-Z][a-z]{2} \d\d )?\d\d:\d\d:\d\d[\d.,Z]*\]? ")
# A progress bar leaves the cursor at its end, so the next message goes on from there.
BAR = re.compile(r".{0,200}?\d%\|[^|]*\| *\S+ \[[^\]]*\] ?|.{0,80}?\d\w* \[\d+:\d\d[^\]]*\] ?")
DRAWN_BAR = re.compile(r"[█━]{4}|\d(?:it/s|s/it)")
PROGRESS = re.compile(
    r"\b(?:epoch|step|iter|iteration|batch|loss)\b[\s:=#'\"(\[]{0,3}\d"
    r"|\b(?:retrying|continuing|skipping|falling back)\b",
    re.IGNORECASE,
)
# Lines that follow a failure without showing that the job went on after it.
NOISE = re.compile(
    r"\s|wandb: |dibs: |frame #\d|Exception raised from |Extension modules: |[=\-*]{8}"
    r"|CUDA kernel errors might|For debugging consider|Compile with `TORCH_|Search for `cuda"
    r"|(?:Current )?[Tt]hread 0x|\[?[EWI]\d{3,4} [\d:.]+ |.{0,300}?(?:Warning: |NCCL INFO )"
)

TRACEBACK = re.compile(r"Traceback \(most recent call last\)(?::$| ?[─-]{2})")
# The first frame of an exception that nothing caught.
OUTERMOST_FRAME = re.compile(r" in (?:<module>|_run_module_as_main|_bootstrap)(?!\w)")
FRAME = re.compile(r'File "|:\d+ in ')
ASSERTION = re.compile(r"(?:^ +|: )(assert[ (].*)")
CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct")
# What stands before a traceback that did not end its process.
HARMLESS = re.compile(r"Exception ignored (?:in|on|while)|Error in atexit|--- Logging error ---")
LOGGED = re.compile(r"\b(?:ERROR|CRITICAL)\b|^Exception in thread")
GROUP_MARGIN = re.compile(r" +[|+] ?")
GROUP_DIVIDER = re.compile(r" +\+(?:-\+)?-{8}")
# Within a traceback any name may be an exception's. Outside, it must look like one.
EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::(?: |$)|$)")
LONE_EXCEPTION = re.compile(r"(?:[a-z_]\w*\.)*[A-Z]\w*(?:Error|Exception): ")
# Processes that share a pipe write an exception's name, colon and message each by itself.
REPEATED = re.compile(r"([A-Za-z_][\w.]{3,80}?)\1+(?:: )+")

# Exceptions and lines that only pass on the failure of another process, or of other tasks.
RELAYED = re.compile(
    r"[\w.]*(?:ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError"
    r"|BrokenProcessPool|SignalException|ExceptionGroup|RemoteTraceback|RayTaskError)\b"
    r"|[\w.]+: Caught \w+ in (?:DataLoader worker|pin memory thread|replica)"
    r"|\w+: DataLoader worker \(pid\(s\) .* exited unexpectedly"
)
LAUNCHER = re.compile(
    r"make(?:\[\d+\])?: \*\*\* \[|srun: error: .*tasks? [\d,-]+: |ERROR conda\.cli\.main_run"
    r"|mpirun (?:detected|noticed) that|.{0,60}\[launch\.py:\d+:sigkill_handler\]"
)
ROOT_CAUSE = "Root Cause (first observed failure)"
SUMMARY_RULE = re.compile(r"={8,}$")
SUMMARY_SIGNAL = re.compile(r" *exitcode *: -(\d{1,2})\b")
SUMMARY_RANK = re.compile(r" *rank *: (\d+)")
SUMMARY_EXIT = re.compile(r" *exitcode *: [1-9]")
BY_SIGNAL = re.compile(r"(?:with|by) (?:signal |<Signals\.)(?!SIGTERM|SIGINT)")
# What a rank says when another has failed, or hangs.
PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|remote process exited|ncclRemoteError"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted"
    r"|\bDist(?:Network|Store)Error|\bRendezvous\w+Error|gloo/transport/|\bBrokenPipeError"
)

HYDRA_HEADING = "Error executing job with overrides"
HYDRA_ADVICE = "Set the environment variable HYDRA_FULL_ERROR=1"

_SHELL = r"(?:(?:[^\s:]{0,200}sh|(?=[^\s:]{0,200}/)[^\s:]{1,200}): |[^\s:]{1,200}: (?:line )?\d+: )"
SHELL_ERROR = re.compile(
    _SHELL + r".*(?:not found|No such file or directory|Permission denied|unbound variable"
    r"|parameter not set|[Ss]yntax error|Exec format error|Is a directory|can't cd to)"
)
# A shell's report of a command that a signal has ended. bash adds the command.
SHELL_SIGNAL = re.compile(
    r"(?:\S+: line \d+: +\d+ )?(Segmentation fault|Bus error|Aborted|Killed|Illegal instruction"
    r"|Floating point exception)(?: *\(core dumped\)| {2,}|$)"
)
# The last words of native code, from its first word on.
FATAL = re.compile(
    r"(?<=^  what\(\):  ).+|Fatal Python error: .+|Watchdog caught collective operation timeout.+"
    r"|(?<=terminated with exception: )[^\[].+|^panic: .+|^thread '.*' .*panicked at .+"
    r"|^LLVM ERROR: .+|^(?:free|malloc|realloc)\(\): .+|^double free or .+|^\S+: .*Assertion `.+"
    r"|error while loading shared libraries: .+|(?<=^Exception in thread \"main\" ).+"
)
STATED_ERROR = re.compile(
    r"(?:^|[:\]|-] ?|\d )(?:error|Error|ERROR|fatal|FATAL|CRITICAL)\b ?[:\]|-]|^ERROR |^FAILED "
    r"|CUDA (?:error|out of memory)|can't open file|No module named"
)
TROUBLE = re.compile(
    r"\b(?:errors?|fail\w*|fatal|cannot|can't|could not|couldn't|unable|invalid|missing|denied"
    r"|refused|unknown|unsupported|no such|not found|no space|not exist|must|diverged|nan|abort\w*"
    r"|out of memory|timed out|too (?:large|small|many|few|high|low))\b",
    re.IGNORECASE,
)
NO_TROUBLE = re.compile(
    r"\b(?:0|no|without) (?:errors?|fail)|(?:errors?|failed)\W{1,3}[\d.]+\b(?!:)|\bwarn",
    re.IGNORECASE,
)
# A line that says only that something has failed, as a script does after the error itself.
BARE_FAILURE = re.compile(r"\b(?:failed|aborting|exiting)(?: with (?:exit )?code \d+)?\W*$", re.I)
NCCL_DETAIL = re.compile(r"nccl[A-Z]\w+: ")
