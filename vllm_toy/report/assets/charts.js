// The pictures of one head.
const BLUE = [45, 130, 220];
const RED = [205, 35, 50];

const quiet = (text) => make("p", { class: "quiet" }, text);
const decode = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const percent = (share) => `${100 * share}%`;
const rowsName = (first, last) => (first === last ? `row ${first}` : `rows ${first} to ${last}`);
const times = (ratio) => (ratio < 1e30 ? `${ratio < 1e6 ? ratio.toLocaleString("en", { maximumSignificantDigits: 3 }) : ratio.toExponential()} times the budget` : "not finite");

// `bars` have a `label`, a `ratio`, and a `first` and a `last` row. One that is `other` is set apart.
function barChart(bars, description) {
  const FLOOR = -2;
  const largest = Math.max(...bars.map((bar) => bar.ratio), 1);
  const top = Math.min(6, Math.max(1, Math.ceil(Math.log10(largest))));
  const y = (ratio) => Math.max(0, top - Math.log10(Math.max(ratio, 0.011))) / (top - FLOOR);
  const own = bars.filter((bar) => !bar.other);
  const room = own.length < bars.length ? 0.8 : 1;
  const width = room / Math.max(own.length, 8);
  const rects = bars.map((bar, index) => make("rect", {
    class: bar.ratio > 1 ? "over" : "within",
    "data-ratio": bar.ratio,
    x: percent(bar.other ? 0.93 : index * width),
    width: percent(bar.other ? 0.07 : 0.85 * width),
    y: percent(y(bar.ratio)),
    height: percent(1 - y(bar.ratio)),
  }, make("title", {}, `${bar.label}: ${times(bar.ratio)}`)));
  const level = (ratio, text) => make("text", { dx: -4, dy: 4, y: percent(y(ratio)), "text-anchor": "end" }, text);
  const tick = (x, anchor, text) => make("text", { x: percent(x), y: "100%", dy: 15, "text-anchor": anchor }, text);
  return make("div", { class: "chart" }, make(
    "svg", { role: "img", "aria-label": description }, ...rects,
    make("line", { class: "dashed", x2: "100%", y1: percent(y(1)), y2: percent(y(1)) }),
    level(10 ** top, top > 3 ? `1e${top}` : 10 ** top), level(1, "budget"), level(0.01, 0.01),
    own.length ? tick(0, "start", own.length > 2 ? `row ${own[0].first}` : rowsName(own[0].first, own.at(-1).last)) : "",
    own.length > 2 ? tick(own.length * width, "end", own.at(-1).last) : "",
    room < 1 ? tick(1, "end", "worst") : "",
  ));
}

function bitmap(levels, rows, columns, colour, description) {
  const canvas = make("canvas", { width: columns, height: rows, role: "img", "aria-label": description });
  const context = canvas.getContext("2d");
  const image = context.createImageData(columns, rows);
  levels.forEach((level, index) => image.data.set(colour(level), 4 * index));
  context.putImageData(image, 0, 0);
  return make("div", { class: "bitmap" }, canvas);
}

const weightColour = (level) => [...BLUE, level];
const errorColour = (level) => (level < 128 ? [...BLUE, level && 40 + level] : [...RED, level]);
const patchName = (patch) => (patch ? `patch (${patch.join(", ")})` : "the class token");

// An image's patches, one of them marked, no taller than a third of the screen.
function patchGrid(picture, colour, description) {
  const [rows, columns] = picture.size;
  const pooled = picture.size.map((side) => Math.ceil(side / picture.pool));
  const frame = bitmap(decode(picture.levels), ...pooled, colour, description);
  frame.style.aspectRatio = `${columns} / ${rows}`;
  frame.style.width = `min(100%, ${2 * columns}rem, min(16rem, 33vh) * ${columns / rows})`;
  if (picture.patch) {
    const [row, column] = picture.patch;
    const place = `top: ${percent((row + 0.5) / rows)}; left: ${percent((column + 0.5) / columns)}`;
    frame.append(make("span", { class: "mark", style: `${place}; height: ${percent(1 / rows)}; width: ${percent(1 / columns)}` }));
  }
  return frame;
}

// `draw` takes an index into `rows`. The slider starts on the row `start`.
function querySlider(rows, start, draw) {
  const slider = make("input", { type: "range", min: 0, max: rows.length - 1, value: rows.indexOf(start), "aria-label": "Query row" });
  const view = make("div");
  slider.hidden = rows.length < 2;
  slider.oninput = () => view.replaceChildren(...draw(slider.valueAsNumber));
  slider.oninput();
  return { slider, view };
}

function patchErrors(errors) {
  const has = errors.isAssumed ? "is taken to have" : "has";
  const worst = `Worst: ${patchName(errors.patch)} of image ${errors.image}, which ${has} ${errors.size.join(" by ")} patches.`;
  const legend = "Red is over the budget, and blank was not checked.";
  return make("div", { id: "patch-errors" }, make("h3", {}, "Error by patch"), patchGrid(errors, errorColour, worst), quiet(`${worst} ${legend}`));
}

function patchWeights(queries, start) {
  const caption = quiet("");
  const { slider, view } = querySlider(queries.map((query) => query.row), start, (index) => {
    const query = queries[index];
    caption.textContent = `Row ${query.row}, ${patchName(query.patch)} of image ${query.image}, gives most, ${query.top}, to ${patchName(query.key)}.`;
    return [patchGrid(query, weightColour, caption.textContent)];
  });
  return make("div", { id: "patch-weights" }, make("h3", {}, "Correct weights"), view, slider, caption);
}

function patchPictures(kept) {
  const weights = kept.patchWeights ? patchWeights(kept.patchWeights, kept.row) : "";
  return make("div", { class: "pictures" }, patchErrors(kept.patchErrors), weights);
}

function shadedTokens(tokens, levels, query) {
  return make("p", { class: "tokens" }, ...tokens.map((token, key) => make("span", {
    class: key === query ? "query" : "",
    style: `background: rgb(${BLUE.join(" ")} / ${0.7 * levels[key] / 255})`,
  }, token)));
}

function weightPictures(kept, tokens) {
  const { rows, top, keys } = kept.weights;
  const levels = decode(kept.weights.levels);
  const width = levels.length / rows.length;
  const isLabelled = tokens.length === width;
  const name = (position) => (isLabelled ? `${position} ${JSON.stringify(tokens[position])}` : position);
  const { slider, view } = querySlider(rows, kept.row, (index) => {
    const caption = top[index]
      ? `Query ${name(rows[index])} gives most, ${top[index]}, to key ${name(keys[index])}.`
      : `Query ${name(rows[index])} sees no key with finite inputs.`;
    const own = levels.subarray(index * width, (index + 1) * width);
    return [make("p", {}, caption), isLabelled ? shadedTokens(tokens, own, rows[index]) : ""];
  });
  const matrix = bitmap(levels, rows.length, width, weightColour, "Attention weights, queries by keys");
  matrix.style.cssText = `max-width: 22rem; height: min(14rem, ${1.2 * rows.length}rem)`;
  return [slider, view, matrix, quiet("Queries down, keys across, each row against its largest weight.")];
}
