// A chart of rates over time, with its latest figure.

import { h, svg } from "../lib/dom.js";
import { compact } from "../lib/format.js";

/** @typedef {{time: number} & Record<string, number>} Sample */
/** @typedef {{field: string, color: string}} Series */

/** The top of an axis, whose half is a round number too. @param {number} largest */
function ceiling(largest) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(largest, 1)));
  return unit * ([2, 4, 6, 8, 10].find((steps) => steps * unit >= largest) ?? 10);
}

/**
 * @param {string} name what it shows, for those who cannot see it
 * @param {Sample[]} all oldest first
 * @param {Series[]} series
 * @param {number} span seconds
 */
export function chart(name, all, series, span) {
  const end = all.at(-1)?.time ?? 0;
  const samples = all.filter(({ time }) => time >= end - span);
  const peak = Math.max(0, ...samples.flatMap((sample) => series.map(({ field }) => sample[field])));
  const top = ceiling(peak);
  const x = (/** @type {Sample} */ { time }) => (100 - (100 * (end - time)) / span).toFixed(2);
  const draw = (/** @type {Series} */ { field, color }) => {
    const line = samples.map((sample) => `${x(sample)},${(100 - (100 * sample[field]) / top).toFixed(1)}`).join(" ");
    const area = svg("polygon", { points: `${x(samples[0])},100 ${line} 100,100` });
    return svg("g", { class: color }, area, svg("polyline", { points: line }));
  };
  return h(
    "div",
    { class: "chart", role: "img", "aria-label": `${name}: at most ${compact(peak)} in the last ${span} seconds` },
    h(
      "div",
      { class: "levels" },
      [top, top / 2, 0].map((level) => h("span", {}, compact(level))),
    ),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      samples.length > 0 && series.map(draw).reverse(),
    ),
    h("div", { class: "times" }, h("span", {}, `${span / 60} min ago`), h("span", {}, "now")),
  );
}
