// Enough of a terminal for logs: colours, and the cursor moves that progress bars use.
// Every other sequence, such as a title or a link, is dropped.

import { legible } from "./log-colours.js";

const TOKEN =
  /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\0-\x1f\x7f-\x9f]|[^\0-\x1f\x7f-\x9f]+/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]{0,2})$/;
const COLUMNS = 2000; // a longer line is broken
const ROWS = 100; // the furthest that the cursor goes up
const PLAIN = {};
const SWITCHES = {
  1: { bold: true },
  2: { dim: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  22: { bold: false, dim: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  39: { ink: null },
  49: { paper: null },
};

const blankLine = () => ({ chars: [], styles: [], changed: true });

export class Terminal {
  lines = [blankLine()];
  #row = 0;
  #column = 0;
  #style = PLAIN;
  #held = "";

  write(text) {
    text = this.#held + text;
    this.#held = UNFINISHED.exec(text.slice(-4200))?.[0] ?? "";
    for (const [token, parameters, command] of text.slice(0, text.length - this.#held.length).matchAll(TOKEN)) {
      if (command) this.#obey(command, parameters);
      else if (token === "\n") this.#move(1, 0);
      else if (token === "\r") this.#column = 0;
      else if (token === "\b") this.#move(0, this.#column - 1);
      else if (token === "\t") this.#move(0, this.#column + 8 - (this.#column % 8));
      else if (!/^[\0-\x1f\x7f-\x9f]/.test(token)) this.#print(token);
    }
  }

  #print(text) {
    for (const char of text) {
      if (this.#column >= COLUMNS) this.#move(1, 0);
      const line = this.lines[this.#row];
      line.chars[this.#column] = char;
      line.styles[this.#column++] = this.#style;
      line.changed = true;
    }
  }

  #move(rows, column) {
    this.#row = Math.max(0, this.lines.length - 1 - ROWS, this.#row + Math.min(rows, ROWS));
    this.#column = Math.min(COLUMNS, Math.max(0, column));
    while (this.lines.length <= this.#row) this.lines.push(blankLine());
  }

  #obey(command, parameters) {
    if (/^[<=>?]/.test(parameters)) return;
    const mode = Number.parseInt(parameters, 10) || 0;
    const [count, column] = [mode || 1, this.#column];
    const moves = {
      A: [-count, column],
      B: [Math.min(count, this.lines.length - 1 - this.#row), column],
      C: [0, column + count],
      D: [0, column - count],
      E: [1, 0],
      F: [-count, 0],
      G: [0, count - 1],
    };
    if (command === "m") this.#style = restyled(this.#style, parameters);
    else if (moves[command]) this.#move(...moves[command]);
    else if (command === "K") this.#erase(mode);
    else if (command === "J" && mode === 0) {
      this.#erase(0);
      this.lines.length = this.#row + 1;
    }
  }

  #erase(mode) {
    const line = this.lines[this.#row];
    if (mode === 1) {
      line.chars.fill(" ", 0, this.#column + 1);
      line.styles.fill(PLAIN, 0, this.#column + 1);
    } else line.chars.length = Math.min(line.chars.length, mode ? 0 : this.#column);
    line.changed = true;
  }
}

function restyled(style, parameters) {
  const codes = parameters.replaceAll("::", ":").split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    const side = (code >= 40 && code < 50) || code >= 100 ? "paper" : "ink";
    if (code === 0) style = PLAIN;
    else if (code === 38 || code === 48) {
      const [red = 0, green = 0, blue = 0] = codes[0] === 2 ? codes.slice(1, 4) : [];
      style = { ...style, [side]: codes[0] === 2 ? `rgb(${red} ${green} ${blue})` : indexed(codes[1] ?? 7) };
      codes.splice(0, codes[0] === 2 ? 4 : 2);
    } else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8) {
      style = { ...style, [side]: indexed((code % 10) + (code >= 90 ? 8 : 0)) };
    } else style = { ...style, ...SWITCHES[code] };
  }
  return style;
}

function indexed(index) {
  if (index < 16) return `var(--ansi-${index})`;
  const cube = [36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6).map((level) => level && 55 + level * 40);
  return `rgb(${(index < 232 ? cube : Array(3).fill(8 + (index - 232) * 10)).join(" ")})`;
}

/** A line as pieces of one style each: `text`, and CSS `rules`. */
export function runsOf({ chars, styles }) {
  const runs = [];
  for (let column = 0; column < chars.length; column++) {
    const style = chars[column] === undefined ? PLAIN : styles[column];
    if (runs.at(-1)?.style !== style) runs.push({ style, text: "" });
    runs.at(-1).text += chars[column] ?? " ";
  }
  return runs.map(({ style, text }) => ({ text, rules: style === PLAIN ? null : rulesOf(style) }));
}

function rulesOf({ ink, paper, bold, dim, italic, underline, inverse }) {
  if (inverse) [ink, paper] = [paper ?? "var(--terminal)", ink ?? "var(--terminal-ink)"];
  // The palette is made to be read on a dark ground. As a ground itself, it takes dark ink.
  if (paper === indexed(0) && !inverse) paper = null;
  if (paper?.startsWith("var(--ansi") || paper === "var(--terminal-ink)") ink = "var(--terminal)";
  return {
    color: legible(ink ?? (dim ? indexed(8) : null), paper),
    "background-color": paper,
    "font-weight": bold ? "bold" : null,
    "font-style": italic ? "italic" : null,
    "text-decoration": underline ? "underline" : null,
  };
}
