"use strict";
// Everything from the trace is added as text nodes, never as markup.
const { layers, notes, tokens } = JSON.parse(document.getElementById("data").textContent);
const map = document.getElementById("map");
const detail = document.getElementById("detail");
const MARKS = { unchecked: "–", precision_loss: "▲", bug: "✕" };
const SEVERITY = ["unchecked", "rounding", "precision_loss", "bug"];
const SVG_TAGS = ["svg", "rect", "line", "text", "title"];

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const paragraphs = (lines) => lines.map((line) => make("p", {}, line));
const describe = (head) =>
  head.ratio === undefined ? "unchecked" : `${head.verdict}, ${head.ratio} times the budget`;

function errorsByRow(spans) {
  if (!spans.length) return paragraphs(["No record says in which row this head was worst."]);
  const top = Math.max(1, Math.ceil(Math.log10(Math.max(...spans.map((span) => span[2]), 1))));
  const y = (ratio) => 90 * (top - Math.log10(Math.max(ratio, 0.011))) / (top + 2);
  const width = 400 / Math.max(spans.length, 12);
  const rowsOf = ([first, last]) => (first === last ? `row ${first}` : `rows ${first}–${last}`);
  const worst = spans.reduce((a, b) => (b[2] > a[2] ? b : a));
  const summary = `Worst: ${rowsOf(worst)}, at ${worst[2]} times the budget.`;
  const bars = spans.map((span, index) => make(
    "rect",
    { class: span[2] > 1 ? "over" : "within", x: index * width, width: width * 0.85, y: y(span[2]), height: 90 - y(span[2]) },
    make("title", {}, `${rowsOf(span)}: ${span[2]}`),
  ));
  const label = (x, at, anchor, text) => make("text", { x, y: at, "text-anchor": anchor }, text);
  const chart = make(
    "svg", { viewBox: "-46 -8 450 116", role: "img", "aria-label": summary }, ...bars,
    make("line", { class: "first", x1: 0, x2: 400, y1: y(1), y2: y(1) }),
    label(-4, y(1) + 4, "end", "budget"), label(-4, 4, "end", `1e${top}`), label(-4, 92, "end", "0.01"),
    label(0, 104, "start", `row ${spans[0][0]}`),
    spans.length > 3 ? label(spans.length * width, 104, "end", `row ${spans.at(-1)[1]}`) : "",
  );
  return [chart, make("p", { class: "quiet" }, summary)];
}

function bitmap(levels, rows, columns, label) {
  const canvas = make("canvas", { width: columns, height: rows, role: "img", "aria-label": label });
  const context = canvas.getContext("2d");
  const image = context.createImageData(columns, rows);
  levels.forEach((level, index) => image.data.set([45, 130, 220, level], 4 * index));
  context.putImageData(image, 0, 0);
  return canvas;
}

function shadedTokens(levels, query) {
  return make("p", { class: "tokens" }, ...tokens.map((token, key) => make("span", {
    class: key === query ? "query" : "",
    style: `background: rgb(45 130 220 / ${0.7 * levels[key] / 255})`,
  }, token)));
}

function attentionWeights(weights, kind) {
  const levels = Uint8Array.from(atob(weights.levels), (character) => character.charCodeAt(0));
  const count = weights.rows.length;
  const width = levels.length / count;
  const labelled = kind === "decoder" && tokens.length === width && weights.pool === 1;
  const slider = make("input", { type: "range", min: 0, max: count - 1, value: count - 1, "aria-label": "Query row" });
  const view = make("div");
  slider.oninput = () => {
    const index = slider.valueAsNumber;
    const [query, grid] = [weights.rows[index], weights.grids[index]];
    const row = levels.subarray(index * width, (index + 1) * width);
    const key = row.indexOf(255) * weights.pool;
    const name = (position) => (labelled ? `${position} ${JSON.stringify(tokens[position])}` : position);
    const near = weights.pool > 1 ? ` or one of the next ${weights.pool - 1}` : "";
    const caption = key < 0
      ? `Query ${name(query)} sees no key with finite inputs.`
      : `Query ${name(query)} gives most, ${weights.top[index]}, to key ${name(key)}${near}.`;
    const patches = grid && bitmap(row.subarray(grid[0], grid[0] + grid[1] * grid[2]), grid[1], grid[2], caption);
    view.replaceChildren(make("p", {}, caption), patches || (labelled ? shadedTokens(row, query) : ""));
  };
  slider.oninput();
  if (weights.grids.some(Boolean)) return [slider, view, make("p", { class: "quiet" }, "The patch grid of that query's image.")];
  const matrix = bitmap(levels, count, width, "Attention weights, queries by keys");
  matrix.style.height = `min(14rem, ${count * 1.2}rem)`;
  return [slider, view, matrix, make("p", { class: "quiet" }, "Queries down, keys across, each row against its largest weight.")];
}

let selected = null;

function open(cell) {
  selected?.setAttribute("aria-selected", false);
  selected?.setAttribute("tabindex", -1);
  selected = cell;
  cell.setAttribute("aria-selected", true);
  cell.tabIndex = 0;
  const [layer, number] = [layers[cell.parentNode.rowIndex - 1], cell.cellIndex - 1];
  const head = layer.heads[number];
  const part = (title, content) => [make("h3", {}, title), ...content];
  detail.replaceChildren(
    make("h2", {}, `${layer.name}, head ${number}`),
    make("p", {}, make("span", { class: `badge ${head.verdict}` }, describe(head))),
    ...(head.note === undefined ? [] : part("Cause and evidence", paragraphs(notes[head.note]))),
    ...(layer.notes.length ? part("Notes", paragraphs(layer.notes)) : []),
    ...(head.ratio === undefined ? [] : [
      ...part("Health of the layer", paragraphs(layer.health.length ? layer.health : ["No flags."])),
      ...part("Error by row", errorsByRow(head.rows)),
      ...part("Attention weights, as they should be", head.weights
        ? attentionWeights(head.weights, layer.kind)
        : paragraphs(["No tensors were kept. --toy-shadow-tensors keeps them."])),
    ]),
  );
}

function drawMap() {
  const widest = Math.max(...layers.map((layer) => layer.heads.length));
  const numbers = Array.from({ length: widest }, (_, head) => make("th", { scope: "col" }, head));
  let worst = { severity: -1, ratio: -1 };
  const rows = layers.map((layer) => make("tr", {}, make("th", { scope: "row" }, layer.name), ...layer.heads.map((head, number) => {
    const level = head.verdict === "rounding" ? Math.min(3, Math.floor(head.ratio * 4)) : "";
    const mark = MARKS[head.verdict] ?? (level > 1 ? "•" : "·");
    const label = `head ${number}: ${describe(head)}`;
    const cell = make("td", { class: `${head.verdict} level-${level}`, title: label, "aria-label": label, tabindex: -1 }, mark);
    const [severity, ratio] = [SEVERITY.indexOf(head.verdict), head.ratio ?? 0];
    if ((severity - worst.severity || ratio - worst.ratio) > 0) worst = { severity, ratio, cell };
    return cell;
  })));
  map.append(make("tbody", {}, make("tr", {}, make("th", { scope: "col" }, "head"), ...numbers), ...rows));
  open(worst.cell);
}

map.addEventListener("click", ({ target }) => target.tagName === "TD" && open(target));
map.addEventListener("keydown", (event) => {
  const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -Infinity], End: [0, Infinity] };
  if (!(event.key in moves)) return;
  event.preventDefault();
  const within = (index, length) => Math.max(1, Math.min(index, length - 1));
  const row = map.rows[within(selected.parentNode.rowIndex + moves[event.key][0], map.rows.length)];
  open(row.cells[within(selected.cellIndex + moves[event.key][1], row.cells.length)]);
  selected.focus();
});
drawMap();
