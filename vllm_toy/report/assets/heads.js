// The heatmap of layers and heads, and the detail of the chosen head.
const { layers, notes, tokens } = JSON.parse(document.getElementById("data").textContent);
const detail = document.getElementById("detail");
const SEVERITY = ["unchecked", "rounding", "precision_loss", "bug"];

const paragraphs = (lines) => lines.map((line) => make("p", {}, line));
const titled = (title, content) => (content.length ? [make("h3", {}, title), ...content] : []);
const describe = (head) => (head.largest ? `${head.verdict}, ${times(head.largest.ratio)}` : head.verdict);
const placeOf = (check) => `${check.row === null ? "" : `row ${check.row} of `}a ${check.name}`;
const isSame = (a, b) => a.name === b.name && a.ratio === b.ratio;

function evidence(head) {
  const { failure } = head;
  const [first, last] = failure.heads;
  const place = placeOf(head.kept && isSame(head.kept, failure) ? head.kept : failure);
  const together = first === last ? [] : [quiet(`The diagnosis of that check, which covered heads ${first} to ${last}:`)];
  return [
    make("p", {}, `This head failed in ${place}: ${times(failure.ratio)}.`),
    ...together,
    ...paragraphs(notes[head.note]),
  ];
}

function commands(layer) {
  const block = (line) => make("div", { class: "command" }, make("pre", {}, make("code", {}, line)), make("button", { class: "copy" }, "Copy"));
  return layer.commands.flatMap(([purpose, line]) => [make("p", {}, purpose), block(line)]);
}

// The tallest bar is always the badge's number. If the rows at hand lack it, it gets its own.
function errorsByRow({ largest, kept, rows }) {
  const bars = (kept?.rows ?? rows).map(([first, last, ratio]) => ({ first, last, ratio, label: rowsName(first, last) }));
  const isDrawn = bars.some((bar) => bar.ratio === largest.ratio);
  const worst = `Worst: ${times(largest.ratio)}, in ${placeOf(kept && isSame(kept, largest) ? kept : largest)}.`;
  let source = "No tensors were kept, so only the rows that checks named as their worst are known. --toy-shadow-tensors keeps them, and adds a picture of the weights.";
  if (kept) source = `The rows drawn are those of ${isSame(kept, largest) ? "that check" : `a ${kept.name}, whose tensors were kept`}.`;
  const words = make("p", { id: "worst" }, worst);
  if (!bars.length) return [words, quiet(source)];
  if (!isDrawn) bars.push({ label: "The worst of all its checks", ratio: largest.ratio, other: true });
  return [barChart(bars, worst), words, quiet(source)];
}

function weights({ kept }, layer) {
  if (!kept?.weights) return [];
  return titled("Attention weights, as they should be", weightPictures(kept, layer.kind === "decoder" ? tokens : []));
}

function findings(head, layer) {
  if (!head.largest) return paragraphs([`Not checked, because ${layer.unchecked}.`]);
  return [
    ...(head.kept?.patchErrors ? [patchPictures(head.kept)] : []),
    ...titled("Cause and evidence", head.failure ? evidence(head) : []),
    ...titled("Error by row", errorsByRow(head)),
    ...weights(head, layer),
    ...titled("This layer's saved failure", head.failure ? commands(layer) : []),
  ];
}

function showHead(cell) {
  const { layer, head, number } = cell;
  const back = make("button", { id: "back" }, "↑ Back to the heatmap");
  back.onclick = () => {
    cell.scrollIntoView({ block: "center" });
    cell.focus();
  };
  detail.replaceChildren(
    back,
    make("h2", {}, `${layer.name}, head ${number}`),
    make("p", {}, make("span", { class: `badge ${head.verdict}` }, describe(head))),
    ...titled("The layer failed as a whole", paragraphs(layer.failure?.lines ?? [])),
    ...findings(head, layer),
    ...titled("Notes on the layer", paragraphs(layer.notes)),
  );
  annotate(detail);
  detail.scrollTop = 0;
}

function cellsOf(layer) {
  return layer.heads.map((head, number) => {
    const level = head.verdict === "rounding" ? `level-${Math.min(3, Math.floor(head.largest.ratio * 4))}` : "";
    const label = `head ${number}: ${describe(head)}`;
    const cell = make("td", { class: `cell ${head.verdict} ${level}`, title: label, "aria-label": label });
    return Object.assign(cell, { layer, head, number });
  });
}

function rowHeader({ label, failure }) {
  const mark = failure ? make("span", { class: `cell ${failure.verdict}`, title: `The layer as a whole: ${failure.verdict}` }) : "";
  return make("th", { scope: "row" }, mark, label);
}

// `rows` are the cells of layers whose names differ only in a number.
function table(name, rows) {
  const widest = Math.max(...rows.map((cells) => cells.length));
  const numbers = Array.from({ length: widest }, (_, head) => make("th", { scope: "col" }, head));
  const body = make(
    "tbody", {},
    make("tr", {}, make("th", { scope: "col" }, "*"), ...numbers),
    ...rows.map((cells) => make("tr", {}, rowHeader(cells[0].layer), ...cells)),
  );
  return [make("h3", {}, name), make("div", { class: "scroll" }, make("table", { role: "grid", "aria-label": name }, body))];
}

// The worst head of the first layer that failed, which the headline names, or else of all layers.
function headToOpen(cells) {
  const severity = (cell) => Math.max(SEVERITY.indexOf(cell.head.verdict), SEVERITY.indexOf(cell.layer.failure?.verdict));
  const ratio = (cell) => cell.head.largest?.ratio ?? 0;
  const first = cells.reduce((a, b) => (severity(b) > severity(a) ? b : a));
  const hasFailed = severity(first) > SEVERITY.indexOf("rounding");
  const rivals = cells.filter((cell) => severity(cell) === severity(first) && (!hasFailed || cell.layer === first.layer));
  return rivals.reduce((a, b) => (ratio(b) > ratio(a) ? b : a));
}

function drawMap(map) {
  const tables = new Map(layers.map((layer) => [layer.table, []]));
  const rows = layers.map(cellsOf);
  for (const cells of rows) tables.get(cells[0].layer.table).push(cells);
  for (const [name, own] of tables) map.append(...table(name, own));
  const select = selectable([...tables.values()].flat(), showHead, detail);
  const cell = headToOpen(rows.flat());
  select(cell);
  const scroll = cell.closest(".scroll");
  scroll.scrollLeft = cell.offsetLeft - scroll.clientWidth / 2;
}

drawMap(document.getElementById("map"));
