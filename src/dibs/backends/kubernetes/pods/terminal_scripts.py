"""The scripts that start and stop the command of a Pod that has a terminal."""

# An attach gets no earlier output, and the kubelet's log no unfinished line. So the command waits
# until the terminal has a size, which the server gives it once it has attached.
START = """
if command -v stty >/dev/null; then
  while size=$(stty size 2>/dev/null); [ "${size:-0 0}" = "0 0" ]; do sleep 0.05; done
fi
exec "$@"
"""

# A shell that controls jobs ignores the stop signal. So that goes to its foreground command,
# and then the shell is hung up. Such a shell leads a session, and ignores SIGTTOU.
STOP = """
stop_signal=$1
for each in /proc/[0-9]*; do
  [ "$each/ns/mnt" -ef /proc/self/ns/mnt ] && read -r stat <"$each/stat" || continue
  pid=${each#/proc/}
  set -- ${stat##*) }
  case $stat in *sh\\)\\ *) ;; *) continue ;; esac
  [ "$4" = "$pid" ] && [ "$5" != 0 ] && [ $((${31} >> 21 & 1)) = 1 ] || continue
  {
    if [ "$6" != "$3" ] && [ "$6" -gt 1 ] && kill "-$stop_signal" "-$6"; then
      while kill -0 "-$6"; do sleep 0.1; done
    fi
    kill -HUP "$pid"
  } &
done 2>/dev/null
wait
"""
