// Numbers and times as people read them.

let skew = 0;

/** Ages are counted on the server's clock, whatever this machine's says. */
export function setServerTime(seconds) {
  skew = seconds * 1000 - Date.now();
}

export const now = () => Date.now() + skew;
export const secondsSince = (time) => Math.max(0, (now() - new Date(time)) / 1000);

/** Makes a format when it is first used, since each one delays a page that may never need it. */
function lazy(Format, locale, options) {
  let format;
  return () => (format ??= new Format(locale, options));
}

const numberFormat = lazy(Intl.NumberFormat, "en", { maximumFractionDigits: 2 });
const dollarFormat = lazy(Intl.NumberFormat, "en", { style: "currency", currency: "USD" });
const clockFormat = lazy(Intl.DateTimeFormat, undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const dayFormat = lazy(Intl.DateTimeFormat, undefined, { month: "short", day: "numeric" });

export const number = (value) => numberFormat().format(value);
/** For what is left of something, so that all that is shown can be had. */
export const roundDown = (value) => Math.floor(value * 100 + 1e-6) / 100;
export const dollars = (value) => dollarFormat().format(value);
export const clock = (time) => clockFormat().format(new Date(time));
export const day = (time) => dayFormat().format(new Date(time));
export const timeZone = () => clockFormat().resolvedOptions().timeZone;
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
// Not an id, a setting's name or a command, which would no longer be what it is.
export const capital = (text) =>
  text.replace(/^(?![a-f]{8}\b|dibs |kubectl )[a-z](?=[a-z']*([ :;,]|$))/, (letter) => letter.toUpperCase());
export const ago = (time) => (secondsSince(time) < 5 ? "just now" : `${duration(secondsSince(time), 1)} ago`);

export function moment(time) {
  const today = new Date(time).toDateString() === new Date(now()).toDateString();
  return today ? clock(time) : `${day(time)}, ${clock(time)}`;
}

export function duration(seconds, parts = 2) {
  if (seconds < 1) return seconds > 0 ? "<1s" : "0s";
  const whole = Math.round(seconds);
  const amounts = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const first = amounts.findIndex(Boolean);
  const words = amounts.map((amount, index) => amount && amount + "dhms"[index]);
  return words
    .slice(first, first + parts)
    .filter(Boolean)
    .join(" ");
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${number(Math.round((bytes / 1024 ** power) * 10) / 10)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Sorted numbers as [first, last] of each unbroken stretch. */
export function stretches(numbers) {
  const found = [];
  for (const each of numbers.toSorted((a, b) => a - b)) {
    if (found.at(-1)?.[1] === each - 1) found.at(-1)[1] = each;
    else found.push([each, each]);
  }
  return found;
}

export const ranges = (numbers) =>
  stretches(numbers)
    .map(([first, last]) => (first < last ? `${first}–${last}` : first))
    .join(", ");

/** As it would be typed into a shell. */
export function commandLine(words) {
  if (words.length === 3 && /^(ba)?sh$/.test(words[0]) && words[1] === "-c") return words[2];
  return words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`)).join(" ");
}
