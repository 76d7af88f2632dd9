// The picture of the whole model: a click on a part shows its article.
function followParts(model) {
  const panel = model.querySelector("#part");
  const articles = [...panel.children];
  const rows = [...model.querySelectorAll("[role=row]")].map((row) => [...row.querySelectorAll(".cell")]);
  const show = (cell) => articles.forEach((article, number) => {
    article.hidden = number !== Number(cell.dataset.part);
  });
  const select = selectable(rows, show, panel);
  const first = model.querySelector("[role=gridcell].first-wrong");
  if (first) select(first);
  for (const button of model.querySelectorAll("#failures button")) {
    button.onclick = () => model.querySelector(`.cell[data-part="${button.dataset.part}"]`).click();
  }
}

document.querySelectorAll("#model").forEach(followParts);
