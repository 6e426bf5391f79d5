// Keeps a log's text readable, whatever colours its program chose for another terminal.

const LEAST_CONTRAST = 4.5;
const GROUND = [20, 21, 27]; // --terminal
const DARKEST_INK = [138, 143, 163]; // --ansi-0

const channelsOf = (colour) => colour?.startsWith("rgb(") && colour.match(/\d+/g).map((each) => Math.min(255, each));

/** Gives the relative luminance that WCAG defines. */
function luminance(channels) {
  const linear = (level) => (level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4);
  const [red, green, blue] = channels.map((each) => linear(each / 255));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

function contrast(one, other) {
  const [darker, lighter] = [one, other].map(luminance).sort((a, b) => a - b);
  return (lighter + 0.05) / (darker + 0.05);
}

/** Gives the ink, made just light or dark enough to be read on the paper. Either may be null, or of the palette. */
export function legible(ink, paper) {
  const [stated, ground] = [channelsOf(ink), channelsOf(paper)];
  if (!stated && !ground) return ink;
  const behind = ground || GROUND;
  const extreme = contrast([255, 255, 255], behind) > contrast([0, 0, 0], behind) ? 255 : 0;
  if (!stated) {
    const isLight = ink !== "var(--terminal)";
    const reads = contrast(isLight ? DARKEST_INK : GROUND, behind) >= LEAST_CONTRAST && isLight === (extreme === 255);
    return reads ? ink : `rgb(${extreme} ${extreme} ${extreme})`;
  }
  let mixed = stated;
  for (let step = 1; step <= 10 && contrast(mixed, behind) < LEAST_CONTRAST; step++)
    mixed = stated.map((each) => Math.round(each + ((extreme - each) * step) / 10));
  return `rgb(${mixed.join(" ")})`;
}
