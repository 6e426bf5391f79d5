"""Finds where a log's last lines begin, counting them as a terminal shows them."""

from collections.abc import Callable

from dibs.model.terminal_lines import CURSOR_UP, LONGEST_MOVE_BYTES, ROW_MOVE

_BLOCK_BYTES = 256 * 1024
# A block with more returns to the first column than this is mostly drawings of a progress bar.
_FEW_RETURNS = 16


def start_of_last(
    read: Callable[[int, int], bytes], end: int, lines: int, reach: int, redrawn_reach: int = 0
) -> int:
    """Returns the offset of the last `lines` lines before `end`. `read` takes offset and size.

    It looks back `reach` bytes, and beyond those through `redrawn_reach` bytes of progress bars.
    """
    if lines == 0:
        return end
    end -= 1  # the last byte ends the last line, newline or not
    while end > 0 and reach > 0:
        start = max(0, end - min(_BLOCK_BYTES, reach))
        # A move that begins in this block may end in the next.
        extended = read(start, end - start + LONGEST_MOVE_BYTES)
        block = extended[: end - start]
        if moves_up := b"\x1b" in block and bool(CURSOR_UP.search(extended)):
            for move in reversed(list(ROW_MOVE.finditer(extended))):
                if move.start() < len(block):
                    lines += -1 if move[0] == b"\n" else int(move[1] or 1)
                    if lines == 0:
                        return start + move.end()
        elif b"\n" in block:
            if (newlines := block.count(b"\n")) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            lines -= newlines
        if redrawn_reach > 0 and (moves_up or _is_redrawn(block)):
            # Following the cursor takes about ten times as long as looking for a newline.
            redrawn_reach -= (end - start) * (10 if moves_up else 1)
        else:
            reach -= end - start
        end = start
    return max(0, end)


def _is_redrawn(block: bytes) -> bool:
    sample = block[: _BLOCK_BYTES // 8]
    return sample.count(b"\r") - sample.count(b"\r\n") > _FEW_RETURNS
